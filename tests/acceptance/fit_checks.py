"""What it means for a fit to be right, or rightly diagnosed."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less

import mlejax as mle

# For likelihoods that may have lower maxima. `assert_regular` still refuses any other problem.
may_be_multimodal = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")


def assert_regular(fit):
    assert {problem.kind for problem in fit.problems} <= {"multimodal"}, fit.problems
    assert fit.converged


def assert_estimates(fit, **expected):
    """Each (estimate, error) holds, to 1e-4 standard errors and to 1e-5 relative."""
    for name, (estimate, error) in expected.items():
        assert np.shape(fit.params[name]) == np.shape(estimate), name
        assert_array_less(np.abs(fit.params[name] - estimate) / error, 1e-4, err_msg=name)
        assert_allclose(fit.se[name], error, rtol=1e-5, err_msg=name)


def assert_solved(fit, loglik, **expected):
    assert_regular(fit)
    assert_estimates(fit, **expected)
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)


def fit_with_warning(model, *data, **keywords):
    """Fit, expecting all the problems in exactly one warning."""
    with pytest.warns(mle.FitWarning) as caught:
        fit = model.fit(*data, **keywords)
    assert sum(issubclass(warning.category, mle.FitWarning) for warning in caught) == 1
    return fit


def message_of(fit, kind):
    return "\n".join(problem.message for problem in fit.problems if problem.kind == kind)


def labels_of(fit, kind):
    return {label for problem in fit.problems if problem.kind == kind for label in problem.params}


def mentions(message, word):
    """Whether `word` stands alone in `message`, so that "z" is not found in "zero"."""
    return re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", message) is not None


def assert_diagnosis(fit, kind, *labels):
    """`kind` is the only problem; exactly `labels` are named and lose their errors."""
    assert not fit.converged
    assert {problem.kind for problem in fit.problems} == {kind}, fit.problems
    assert labels_of(fit, kind) == set(labels)
    assert all(mentions(message_of(fit, kind), label) for label in labels), fit.problems
    errors = np.concatenate([np.ravel(fit.se[name]) for name in fit.params])
    assert {fit.names[index] for index in np.flatnonzero(np.isnan(errors))} == set(labels)


def assert_unbounded(fit, parameter):
    """With no maximum the other parameters have no estimate either, so they may be named too."""
    assert not fit.converged
    assert parameter in labels_of(fit, "unbounded"), fit.problems
    assert mentions(message_of(fit, "unbounded"), parameter)
    assert np.isnan(fit.se[parameter])


def assert_wrong_sign(fit):
    assert not fit.converged
    assert "negative log-likelihood" in message_of(fit, "unbounded"), fit.problems


def assert_refused(words, function, *arguments, **keywords):
    """The call raises `InputError` with each of `words` in its message."""
    with pytest.raises(mle.InputError) as refusal:
        function(*arguments, **keywords)
    assert all(mentions(str(refusal.value), word) for word in words), refusal.value
