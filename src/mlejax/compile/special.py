"""Float64 special functions in branch-free arithmetic that XLA can vectorise.

These replace primitives after differentiation: their own derivatives are not meant to be
used. Each is jitted so that it is traced once per shape; XLA inlines the calls and merges
the work that functions of the same argument share.
"""

import math
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlejax.trace.jax_internals import BEFORE_0_12

# Near-minimax fits, highest power first. The gamma ones are Stirling tails for z >= 4.
# fmt: off
_LOG_ABOVE = (-0.003957049346377268, -0.08114097784774359, -0.48507786160740063,
              -1.1928794240887384, -1.2826777464316697, -0.5)
_LOG_BELOW = (0.004038481526236625, 0.09750136887163507, 0.7333850102644003, 2.4477715020258564,
              4.040440287864094, 3.2320221595300054, 1.0)
_HALF_SINE = (5.633933781537854e-08, -3.59864335298231e-06, 0.0001604411507421909,
              -0.004681754132340976, 0.07969262624604301, -0.6459640975062443, 1.5707963267948966)
_LGAMMA = (-0.009270537961723677, 0.004897400222972809, -0.0018485657084907699,
           0.0008398890452701349, -0.0005952098662897389, 0.0007936505792475166,
           -0.00277777777714881, 0.08333333333333302)
_DIGAMMA = (-0.12187734127140076, 0.060156789876368126, -0.02005399419388151,
            0.007547968675167764, -0.004166247559344269, 0.003968250794862893,
            -0.008333333324038556, 0.0833333333333288)
_TRIGAMMA = (8.232995388124817, -3.771046038392086, 1.0029303737636364, -0.2478601563078176,
             0.07565294437511014, -0.03333212536807354, 0.023809516680798816,
             -0.033333333316892956, 0.16666666666666036)
_ERF = (-7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
        1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
        -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777,
        0.11283791670945006, -0.37612638903183543, 1.1283791670955126)
_ERFCX_ABOVE = (6.211953884794861e-05, 0.0011830947714944857, 0.011028462691235405,
                0.06510237163349418, 0.26619241915623737, 0.7791771174330121,
                1.6329719609912599, 2.372547856137565, 2.1899345879660252, 1.0)
_ERFCX_BELOW = (0.00011010401584785494, 0.0020969808836725804, 0.01960249317781359,
                0.11643943961788694, 0.48153245045673104, 1.4377023990638602, 3.120639232414346,
                4.840673685475111, 5.116863967235949, 3.3183137550615296, 1.0)
# fmt: on
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def replacements(platform: str) -> dict[str, Callable[..., Array]]:
    """The float64 primitives worth replacing on this platform and JAX version, by name."""
    if platform == "any":  # the one that pays even in a small fit, being also quicker to compile
        return {"trigamma": trigamma}
    gamma_family: dict[str, Callable[..., Array]]
    gamma_family = {"lgamma": lgamma, "digamma": digamma, "trigamma": trigamma}
    if platform != "cpu":
        return gamma_family
    if not BEFORE_0_12:  # Its logs are fast.
        return {**gamma_family, "pow": power}
    logs = {"log": lambda x, accuracy=None: log(x), "log1p": lambda x, accuracy=None: log1p(x)}
    return {**gamma_family, **logs, "pow": power, "erf": erf, "erfc": erfc}


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = lax.add(lax.mul(x, coefficients[0]), coefficients[1])
    for coefficient in coefficients[2:]:
        total = lax.add(lax.mul(total, x), coefficient)
    return total


@jax.jit
def log(x: Array, x_minus_one: Array | None = None) -> Array:
    # x = 2**exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    f = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64) - 1.0
    if x_minus_one is not None:
        f = jnp.where(exponent == 0, x_minus_one, f)
    # XLA may end a fused loop at a quotient that is used twice, so this form uses it once.
    fraction = f + f * f * _polynomial(_LOG_ABOVE, f) / _polynomial(_LOG_BELOW, f)
    # Only AVX-512 converts a vector of int64 to floats.
    value = exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2) + fraction
    # A subnormal counts as zero, as it does to XLA on a CPU, the only place where this is used.
    edge = jnp.where(x < 0.0, math.nan, jnp.where(x < sys.float_info.min, -math.inf, x))
    return jnp.where((x >= sys.float_info.min) & (x < math.inf), value, edge)


@jax.jit
def log1p(x: Array) -> Array:
    return log(x + 1.0, x)


def _fastest_log(x: Array) -> Array:
    return lax.platform_dependent(x, cpu=log, default=lax.log) if BEFORE_0_12 else lax.log(x)


@jax.jit
def _shift(x: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Reflect negative x to a = 1 - x, then step a < 4 up to z = a + 4.

    Returns where each was done, a, z and u, in which a (a + 1) (a + 2) (a + 3) = u (u + 2).
    """
    reflected = x < -1e-100  # Closer to zero the steps alone do, and the sine could underflow.
    a = jnp.where(reflected, 1.0 - x, x)
    stepped = a < 4.0
    return reflected, stepped, a, jnp.where(stepped, a + 4.0, a), a * (a + 3.0)


@jax.jit
def _sine_cosine(x: Array) -> tuple[Array, Array]:
    """sin(pi r) / pi and cos(pi r), where r is x less the nearest integer."""
    r = x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    half = r * _polynomial(_HALF_SINE, r * r)  # sin(pi r / 2)
    square = half * half
    return half * lax.sqrt(1.0 - square) * (2 / math.pi), 1.0 - 2.0 * square


@jax.jit
def lgamma(x: Array) -> Array:
    reflected, stepped, _, z, u = _shift(x)
    t = 1.0 / z
    tail = t * _polynomial(_LGAMMA, t * t) + (math.log(2 * math.pi) - 1) / 2
    factor = jnp.where(reflected, _sine_cosine(x)[0], 1.0) / jnp.where(stepped, u * (u + 2.0), 1.0)
    # log(z / 4) is small, and so is rounded less than log(z), where the two terms cancel.
    leading = (z - 0.5) * (_fastest_log(0.25 * z) + 0.38629436111989063)  # log(4) - 1
    value = leading + _fastest_log(abs(factor)) + tail
    value = jnp.where(abs(x - 1.5) == 0.5, 0.0, jnp.where(reflected, -value, value))
    return jnp.where(x < -(2.0**52), math.inf, value)


@jax.jit
def digamma(x: Array) -> Array:
    reflected, stepped, a, z, u = _shift(x)
    t = 1.0 / z
    series = _fastest_log(0.25 * z) + math.log(4) - t * (t * _polynomial(_DIGAMMA, t * t) + 0.5)
    sine, cosine = _sine_cosine(x)
    sine = jnp.where(reflected, sine, 1.0)
    cosine = jnp.where(reflected, jnp.where(sine == 0.0, math.nan, cosine), 0.0)
    # above / below is the sum of 1 / (a + k) over the steps; it shares the cotangent's division.
    above = jnp.where(stepped, (4.0 * a + 6.0) * (u + 1.0), 0.0)
    below = jnp.where(stepped, u * (u + 2.0), 1.0)
    return series - (above * sine + cosine * below) / (below * sine)


@jax.jit
def trigamma(x: Array) -> Array:
    reflected, stepped, _, z, u = _shift(x)
    t = 1.0 / z
    series = t + t * t * (t * _polynomial(_TRIGAMMA, t * t) + 0.5)
    product = u * (u + 2.0)
    # The sum of 1 / (a + k)**2 over the four steps, on a common denominator.
    steps = (((4.0 * u + 22.0) * u + 44.0) * u + 36.0) / (product * product)
    value = series + jnp.where(stepped, steps, 0.0)
    sine = _sine_cosine(x)[0]
    value = jnp.where(reflected, 1.0 / (sine * sine) - value, value)
    return jnp.where(x == -math.inf, math.inf, value)


def power(x: Array, y: Array) -> Array:
    """x**y with a relative error of about 1 + |y log x| ulp."""
    if isinstance(y, int | float) and y in (-1, 0, 1, 2):
        return lax.integer_pow(x, int(y))  # Exact, and cheaper.
    return _power(jnp.asarray(x, jnp.float64), jnp.asarray(y, jnp.float64))


@jax.jit
def _power(x: Array, y: Array) -> Array:
    size = abs(x)
    value = lax.exp(jnp.where((y == 0.0) | (size == 1.0), 0.0, y * _fastest_log(size)))
    whole = lax.floor(y) == y
    odd = whole & (lax.floor(0.5 * y) != 0.5 * y)
    value = jnp.where(odd & (lax.bitcast_convert_type(x, jnp.int64) < 0), -value, value)
    return jnp.where((x < 0.0) & (x > -math.inf) & ~whole, math.nan, value)


@jax.jit
def _erfc_of_size(x: Array) -> Array:
    a = lax.min(abs(x), 27.0)
    # exp magnifies the rounding of a**2, so square a's leading 26 bits, which is exact.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(a, jnp.int64) & -(2**27), jnp.float64)
    rest = _polynomial((1 / 6, 0.5, 1.0, 1.0), (high - a) * (high + a))
    above = lax.exp(-high * high) * rest * _polynomial(_ERFCX_ABOVE, a)
    return above / _polynomial(_ERFCX_BELOW, a)


@jax.jit
def erfc(x: Array) -> Array:
    tail = _erfc_of_size(x)
    return jnp.where(x < 0.0, 2.0 - tail, tail)


@jax.jit
def erf(x: Array) -> Array:
    near_zero = x * _polynomial(_ERF, x * x)
    return jnp.where(abs(x) < 1.0, near_zero, lax.sign(x) * (1.0 - _erfc_of_size(x)))
