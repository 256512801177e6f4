"""The keywords of `fit`: sorting data from options, and checking the options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import jax

from mlejax.data import Request
from mlejax.errors import InputError, listing, suggestion
from mlejax.infer.covariance import checked_kind
from mlejax.parameters.specification import Specification


@dataclass(frozen=True, eq=False)
class Options:
    start: Any = None
    fix: Any = None
    solver: Any = "auto"
    batch_size: int | None = None
    starts: Any = "auto"
    seed: int = 0
    cov: Any = "auto"
    freq_weights: Any = None
    sampling_weights: Any = None
    missing: str = "raise"
    independent_rows: bool = False
    unit: Any = None
    penalty: Any = None
    quadrature: int | None = None
    reml: Any = None
    devices: Any = None
    max_iter: int | None = None
    tol: float = 1e-10
    verbose: bool = False
    progress: bool | None = None


_NAMES = [field.name for field in fields(Options)]


def split_keywords(spec: Specification, keywords: Mapping[str, Any]) -> tuple[Options, Request]:
    data = {name: value for name, value in keywords.items() if name not in _NAMES}
    for name in data.keys() - spec.data_arguments.keys():
        if name in spec.declared:
            raise InputError(
                f"{name!r} is a parameter, not data. Pass start={{{name!r}: ...}} to start it "
                f"somewhere, or fix={{{name!r}: ...}} to hold it."
            )
        raise InputError(
            f"{name!r} is neither a data argument of {spec.title} nor an option."
            f"{suggestion(name, [*spec.data_arguments, *_NAMES])} The data arguments are "
            f"{listing(list(spec.data_arguments)) or 'none'}; the options are {', '.join(_NAMES)}."
        )
    options = _checked(Options(**{name: keywords[name] for name in keywords.keys() - data.keys()}))
    weights = options.freq_weights, options.sampling_weights
    return options, Request(spec.data_arguments, data, options.missing, *weights)


def _checked(options: Options) -> Options:
    is_optax = hasattr(options.solver, "init") and hasattr(options.solver, "update")
    if not is_optax:
        _choose(
            "solver",
            options.solver,
            ("auto", "newton", "bhhh", "lbfgs"),
            "an optax optimizer such as optax.adam(0.05)",
        )
    if options.penalty is not None and not callable(options.penalty):
        _choose("penalty", options.penalty, ("jeffreys",), "a function of the parameters")
    _choose("missing", options.missing, ("raise", "drop", "keep"))
    for name, default, least in (
        ("starts", "auto", 1),
        ("max_iter", None, 0),
        ("batch_size", None, 1),
        ("seed", 0, 0),
    ):
        value = getattr(options, name)
        if not (isinstance(value, Integral) and int(value) >= least) and value != default:
            raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    if not (isinstance(options.tol, Real) and 0 < options.tol < 1):
        raise InputError(
            "`tol` is the squared distance to the maximum, in standard errors, at which to stop. "
            f"It must lie between 0 and 1, not {options.tol!r}."
        )
    if options.batch_size is not None and not is_optax:
        raise InputError("`batch_size` needs an optax optimizer, such as solver=optax.adam(0.05).")
    weight_kind = None if options.freq_weights is None else "frequency"
    cov = checked_kind(options.cov, weight_kind if options.sampling_weights is None else "sampling")
    return replace(options, cov=cov, devices=_devices(options.devices))


def _choose(name: str, value: Any, choices: tuple[str, ...], other: str = "") -> None:
    if not (isinstance(value, str) and value in choices):
        hint = suggestion(value, choices) if isinstance(value, str) else ""
        allowed = ", ".join(map(repr, choices)) + (other and f" or {other}")
        raise InputError(f"`{name}` must be one of {allowed}, not {value!r}.{hint}")


def _devices(given: Any) -> tuple[Any, ...] | None:
    if given is None:
        return None
    devices = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise InputError(f"`devices` takes JAX devices, such as jax.devices(), not {given!r}.")
    return devices
