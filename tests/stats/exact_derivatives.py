"""Values and two derivatives, from JAX and from mpmath, and distributions written in mpmath."""

import jax
import mpmath as mp
import numpy as np
from numpy.testing import assert_allclose


def from_jax(function, points):
    """Values, gradients and Hessians at each row of `points`, in one compilation."""

    def gradient(point):
        value, slope = jax.value_and_grad(lambda p: function(*p))(point)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jit(jax.vmap(jax.jacfwd(gradient, has_aux=True)))(
        np.array(points, float)
    )
    return np.array(value), np.array(slope), np.array(hessian)


def from_mpmath(function, point, free):
    """Central differences with 120 digits, just off zero, where a formula may be 0 / 0."""
    with mp.workdps(120):
        steps = np.array([mp.mpf(10) ** -25 * (abs(point[i]) or 1) for i in free])
        centre = np.array([mp.mpf(v or 1e-40 * (i in free)) for i, v in enumerate(point)])
        moves = np.eye(len(point), dtype=int)[free] * steps[:, None]
        value = np.array(function(*centre))
        up, down = ([np.array(function(*(centre + s * m))) for m in moves] for s in (1, -1))
        hessian = np.empty((len(free), len(free), *value.shape))
        for i, j in zip(*np.triu_indices(len(free)), strict=True):
            if i == j:
                difference = up[i] + down[i] - 2 * value
            else:
                difference = np.array(function(*(centre + moves[i] + moves[j]))) + value
                difference = difference - up[i] - up[j]
            hessian[i, j] = hessian[j, i] = np.array(difference / (steps[i] * steps[j]), float)
        slope = [(u - d) / (2 * step) for u, d, step in zip(up, down, steps, strict=True)]
        return value.astype(float), np.array(slope, float), hessian


def assert_matches(found, expected, point, free, rtol=1e-9):
    """Compare on the scale of each argument, allowing for the rounding of the largest entry."""
    scale = np.array([abs(point[i]) for i in free])
    scale = np.where((scale > 0) & (scale < 1e-15), scale, np.maximum(scale, 1))
    pairs = [
        (found[0], expected[0]),
        (found[1][free] * scale, expected[1] * scale),
        (
            found[2][np.ix_(free, free)] * np.outer(scale, scale),
            expected[2] * np.outer(scale, scale),
        ),
    ]
    size = 0.0
    for order, (actual, desired) in enumerate(pairs):
        size = max(size, np.max(np.abs(desired)))
        message = f"derivative {order} at {point}"
        assert_allclose(actual, desired, rtol=rtol, atol=1e-3 * rtol * size, err_msg=message)


def check(function, reference, points, free=None, rtol=1e-9):
    free = list(range(len(points[0]))) if free is None else free
    for point, *found in zip(points, *from_jax(function, points), strict=True):
        assert_matches(found, from_mpmath(reference, point, free), point, free, rtol)


def both_tails(tail, is_upper):
    logs = mp.log(tail), mp.log1p(-tail)
    return logs[::-1] if is_upper else logs


def gamma_tails(a, x):
    if x > a + 10 * mp.sqrt(a) + 30:
        return both_tails(mp.gammainc(a, x, mp.inf, regularized=True), True)
    series = mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    return both_tails(mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series, False)


def beta_tails(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, 1 - x)[::-1]
    if x > 0.99 and (1 - x) * a < 40:  # the series in x would be slow
        return both_tails(_beta_series(b, a, 1 - x), True)
    return both_tails(_beta_series(a, b, x), False)


def _beta_series(a, b, x):
    series = mp.hyper([a + b, 1], [a + 1], x, maxterms=10**6, force_series=True)
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * series
