"""NIST's certified nonlinear regressions, from both published starts and a sigma of 1."""

import pytest
from fit_checks import assert_regular, may_be_multimodal
from numpy.testing import assert_allclose

from benchmarks.nist_models import problems

LOWER = ["Chwirut2", "DanWood", "Gauss1", "Lanczos3", "Misra1a"]
AVERAGE = ["ENSO", "Kirby2", "MGH17", "Misra1c", "Nelson"]
HIGHER = ["Eckerle4", "MGH09", "Rat42", "Thurber"]


@pytest.fixture(scope="module")
def problem_named(shared):
    return {problem.name: problem for problem in problems(shared / "reference" / "nist")}


@may_be_multimodal
@pytest.mark.parametrize("start", [0, 1], ids=["far", "near"])
@pytest.mark.parametrize("name", LOWER + AVERAGE + HIGHER)
def test_four_certified_digits(problem_named, name, start):
    problem = problem_named[name]

    fit = problem.model.fit(problem.data, start={"b": problem.starts[start]})

    assert_regular(fit)
    assert_allclose(fit.params["b"], problem.certified, rtol=1e-4)
    assert_allclose(fit.params["sigma"], problem.certified_sigma, rtol=1e-4)
