"""Did a new teaching method (psi) improve grades? A probit on Spector and Mazzeo's 32 students."""

from pathlib import Path

import pandas as pd
from jax.scipy.stats import norm

import mlejax as mle


# The decorator names the parameters. Every other argument is data.
@mle.model(beta=mle.coefficients("X"))
def probit(beta, X, y):
    return norm.logcdf((2 * y - 1) * (X @ beta))


students = pd.read_csv(Path(__file__).parent / "data" / "grades.csv", comment="#")
fit = probit.fit(students, y="grade", X="~ gpa + tuce + psi")
print(fit)
