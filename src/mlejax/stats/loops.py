"""The continued fractions behind the incomplete gamma and beta functions.

Each loop sits in a `custom_jvp` function that returns the fraction's Taylor coefficients up
to some order, and whose rule calls the function of the next order. So JAX never
differentiates a loop, and a Hessian runs one. Operands and results all have one shape.
The engine trusts the functions of `ELEMENTWISE`, by name, to keep rows apart.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlejax.stats.taylor import Powers, Series, Taylor, independent, monomials, raised

Arrays = tuple[Array, ...]
ELEMENTWISE: dict[str, Callable[..., Arrays]] = {}
MAX_ORDER = 6
_MAX_DEPTH = 10_000
_TOLERANCE = 1e-19  # below rounding, since derivatives converge later than the value
# At an integer shape a numerator vanishes and ends the fraction, but not its derivatives.
_FASTEST_SHRINK = 0.02

# (n, *variables, extra) -> (a_n, b_n) of the fraction b_0 + a_1 / (b_1 + a_2 / (b_2 + ...))
Terms = Callable[..., tuple[Taylor, Taylor]]


def _gamma_terms(n: Array, a: Taylor, x: Taylor, upper: Array) -> tuple[Taylor, Taylor]:
    """Where `upper` is 1, the fraction is x^a e^-x / Gamma(a, x), after Legendre.

    Where it is 0, it is x^(a+1) e^-x / gamma(a + 1, x).
    """
    numerator = ((a - n) * upper + x * (1 - upper)) * n
    return numerator, (x - a) * (2 * upper - 1) + (1 + n * (1 + upper))


def _beta_terms(n: Array, a: Taylor, b: Taylor, x: Taylor, rest: Array) -> tuple[Taylor, Taylor]:
    """The fraction x^a (1-x)^b / B(x; a, b), in the form of DiDonato and Morris.

    `rest` is 1 - x, given apart because x near 1 has lost its digits.
    """
    y = Taylor((x * -1).terms | {x.constant: rest}, x.order)
    previous = a + abs(2 * n - 1)  # abs avoids 0 / 0 at n = 0
    share = x / previous
    step = (b - n) * share * n
    numerator = (a + (n - 1)) * (a + b + (n - 1)) * share * step
    gap = a * y - b * x + y * n + (n + 1)
    return numerator, step + n + (a + n) / (a + (2 * n + 1)) * gap


def _depth(terms: Terms, operands: Arrays) -> tuple[Array, Array]:
    """How many terms the slowest element needs, and which elements have converged by then."""
    variables = independent(operands[:-1], 0)

    def values(n: Array) -> list[Array]:
        parts = terms(n, *variables, operands[-1])
        return [jnp.asarray(part.terms[part.constant]) for part in parts]

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        n, ratio, error = state
        numerator, denominator = values(n + 1)
        carried = numerator / ratio
        ratio = denominator + carried
        return n + 1, ratio, error * jnp.maximum(abs(carried / ratio), _FASTEST_SHRINK)

    zero = jnp.zeros((), operands[0].dtype)
    depth, _, error = lax.while_loop(
        lambda state: (state[0] < _MAX_DEPTH) & jnp.any(state[2] > _TOLERANCE),
        step,
        (zero, values(zero)[1], jnp.ones_like(operands[0])),
    )
    return depth, error <= _TOLERANCE


def _expand(terms: Terms, operands: Arrays, order: int) -> Arrays:
    """The fraction's Taylor coefficients, summed from its far end, which is the stable way."""
    depth, converged = _depth(terms, operands)
    variables = independent(operands[:-1], order)
    wanted = monomials(len(variables), order)

    def step(state: tuple[Array, Series]) -> tuple[Array, Series]:
        n, tail = state
        numerator = terms(n + 1, *variables, operands[-1])[0]
        denominator = terms(n, *variables, operands[-1])[1]
        return n - 1, (denominator + numerator / Taylor(tail, order)).terms

    start: Series = {p: jnp.full_like(operands[0], 0 if any(p) else 1e30) for p in wanted}
    _, fraction = lax.while_loop(lambda state: state[0] >= 0, step, (depth, start))
    return tuple(jnp.where(converged, fraction[powers], jnp.nan) for powers in wanted)


def _register(family: str, terms: Terms, order: int = 0) -> Callable[..., Arrays]:
    """Define the functions of this order and above. The last operand is not differentiated."""

    def coefficients(*operands: Array) -> Arrays:
        return _expand(terms, operands, order)

    def rule(operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        if higher is None:
            raise NotImplementedError(
                f"The incomplete {family} function has derivatives up to order {MAX_ORDER} only."
            )
        count = len(operands) - 1
        known = dict(zip(monomials(count, order + 1), higher(*operands), strict=True))
        wanted = monomials(count, order)

        def slope(powers: Powers) -> Array:
            parts = ((powers[i] + 1) * known[raised(powers, i)] * tangents[i] for i in range(count))
            return jnp.asarray(sum(parts))

        return tuple(known[powers] for powers in wanted), tuple(map(slope, wanted))

    higher = _register(family, terms, order + 1) if order < MAX_ORDER else None
    name = f"{family}_fraction_order{order}_elementwise"
    coefficients.__name__ = coefficients.__qualname__ = name
    function = jax.custom_jvp(coefficients)
    function.defjvp(rule)
    ELEMENTWISE[name] = function
    return function


_gamma = _register("gamma", _gamma_terms)
_beta = _register("beta", _beta_terms)


def gamma_fraction(a: Array, x: Array, upper: Array) -> Array:
    """The fraction of `_gamma_terms`; `upper` should hold where x >= a + 1."""
    return _gamma(*jnp.broadcast_arrays(a, x, upper.astype(x.dtype)))[0]


def beta_fraction(a: Array, b: Array, x: Array, y: Array, swap: Array) -> Array:
    """The fraction of `_beta_terms` for y = 1 - x, or where `swap` holds, for the upper tail."""
    a, b = jnp.where(swap, b, a), jnp.where(swap, a, b)
    x, y = jnp.where(swap, y, x), jnp.where(swap, x, y)
    # The smaller of the two has the more accurate derivatives.
    return _beta(*jnp.broadcast_arrays(a, b, jnp.where(x > y, 1 - y, x), y))[0]
