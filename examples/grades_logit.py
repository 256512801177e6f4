"""A logit with its iteration log, LR chi2 and McFadden's pseudo-R2.

The data are Spector and Mazzeo's (1980), as worked in Richard Williams's handout "Maximum
Likelihood Estimation" (University of Notre Dame).
"""

from pathlib import Path

import jax
import pandas as pd

import mlejax as mle


@mle.model(beta=mle.coefficients("X"))
def logit(beta, X, grade):
    eta = X @ beta
    return grade * eta - jax.nn.softplus(eta)


students = pd.read_csv(Path(__file__).parent / "data" / "grades.csv", comment="#")
full = logit.fit(students, X="~ gpa + tuce + psi", verbose=True)
null = logit.fit(students, X="~ 1")
test = mle.lr_test(null, full)
pseudo_r2 = 1 - full.loglik / null.loglik

print(full)
print(f"LR chi2({test.df}) = {test.statistic:.2f}, p = {test.pvalue:.4f}")
print(f"McFadden's pseudo-R2 = {pseudo_r2:.3f}")
