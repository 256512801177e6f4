"""Three binary visits for each patient: too few for Laplace, so the default uses quadrature."""

import jax
import numpy as np

import mlejax as mle


@mle.model(beta=mle.coefficients("X"), sd=mle.positive(), u=mle.random(by="patient"))
def relapse(beta, sd, u, X, y):
    eta = X @ beta + sd * u
    return y * eta - jax.nn.softplus(eta)


rng = np.random.default_rng(0)
patient = np.repeat(np.arange(300), 3)
dose = rng.normal(size=900)
y = rng.logistic(size=900) < 0.5 - dose + 2 * rng.normal(size=300)[patient]
visits = {"patient": patient, "dose": dose, "y": y}

fit = relapse.fit(visits, X="~ dose")
laplace = relapse.fit(visits, X="~ dose", quadrature=1)

print(fit)
print(f"sd is {fit.params['sd']:.3f}; Laplace's approximation gives {laplace.params['sd']:.3f}")
