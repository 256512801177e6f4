"""Which genes respond to a treatment? One negative binomial regression a gene, simulated."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import nbinom
from scipy.stats import false_discovery_control

import mlejax as mle

GENES, SAMPLES = 1000, 24


@mle.model(beta=mle.coefficients("X"), size=mle.positive())
def expression(beta, size, X, counts):
    return nbinom.logpmf(counts, size, size / (size + jnp.exp(X @ beta)))


rng = np.random.default_rng(0)
treated = np.arange(SAMPLES) % 2
design = np.column_stack([np.ones(SAMPLES), treated])
changed = rng.random(GENES) < 0.1
log_fold_change = changed * rng.choice([-1.2, 1.2], GENES)
means = np.exp(rng.uniform(3, 6, (GENES, 1)) + np.outer(log_fold_change, treated))
counts = rng.negative_binomial(5, 5 / (5 + means))

# Each row of `counts` is one dataset, and all of them share the design.
full = expression.fit_many(counts=counts, X=mle.shared(design))
null = expression.fit_many(counts=counts, X=mle.shared(design[:, :1]))
test = mle.lr_test(null, full)

regular = (full.status == "ok") & (null.status == "ok")
called = false_discovery_control(np.where(regular, test.pvalue, 1.0)) < 0.05

print(full)
print(f"{called.sum()} genes called at a false discovery rate of 5%")
print(f"{(called & changed).sum()} of them are among the {changed.sum()} that truly changed")
