"""The keywords of `fit`: sorting data from options, and checking the options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal

import jax

from mlejax.arrays import PyTree
from mlejax.data.records import Request, WeightKind
from mlejax.data.table import snapshot
from mlejax.errors import InputError, listing, suggestion
from mlejax.fitting.cov_options import Cov, checked_kind
from mlejax.latent.integration import UNIT
from mlejax.parameters.layout import Labels
from mlejax.parameters.specification import Function, Specification

if TYPE_CHECKING:
    import optax

Keywords = Mapping[str, PyTree]


@dataclass(frozen=True, eq=False)
class Options:
    start: PyTree = None
    fix: PyTree = None
    solver: "str | optax.GradientTransformation" = "auto"
    batch_size: int | None = None
    starts: int | Literal["auto"] = "auto"
    seed: int = 0
    cov: Cov = "observed"
    freq_weights: PyTree = None
    sampling_weights: PyTree = None
    missing: str = "raise"
    independent_rows: bool = False
    unit: PyTree = None
    penalty: Function | Literal["jeffreys"] | None = None
    quadrature: int | None = None
    reml: Labels | bool = None
    devices: tuple[jax.Device, ...] | None = None
    max_iter: int | None = None
    tol: float = 1e-10
    verbose: bool = False
    progress: bool | None = None

    @property
    def integrates(self) -> bool:
        """Whether the terms are to be integrated or summed by group, random effects apart."""
        given = self.unit, self.quadrature, self.reml
        return any(own is not None and own is not False for own in given)


_NAMES = [field.name for field in fields(Options)]
_SOLVERS = ("auto", "newton", "bhhh", "lbfgs")
# Options that are whole numbers, each with its default and its least value.
_COUNTS = (("starts", "auto", 1), ("max_iter", None, 0), ("batch_size", None, 1), ("seed", 0, 0))
ROW_OPTIONS = ("freq_weights", "sampling_weights", "missing", "unit")  # they set the observations


def bears_on_data(keyword: str) -> bool:
    return keyword in ROW_OPTIONS or keyword not in _NAMES


def with_snapshots(keywords: Keywords) -> dict[str, PyTree]:
    return {name: snapshot(own) if bears_on_data(name) else own for name, own in keywords.items()}


def group_keys(spec: Specification, keywords: Keywords) -> dict[str, list[PyTree]]:
    """For each random effect and for `UNIT`: the columns or arrays that label its groups."""

    def columns(by: PyTree) -> list[PyTree]:
        is_names = isinstance(by, list | tuple) and all(isinstance(item, str) for item in by)
        return list(by) if is_names and 0 < len(set(by)) == len(by) else [by]

    wanted = {name: effect.by for name, effect in spec.random.items()}
    wanted |= {} if keywords.get("unit") is None else {UNIT: keywords["unit"]}
    return {
        name: [keywords.get(key, key) if isinstance(key, str) else key for key in columns(by)]
        for name, by in wanted.items()
    }


def split_keywords(spec: Specification, keywords: Keywords) -> tuple[Options, Request]:
    data = {name: value for name, value in keywords.items() if name not in _NAMES}
    named = group_keys(spec, {"unit": keywords.get("unit")}).values()
    labels = {key for keys in named for key in keys if isinstance(key, str)}
    for name in data.keys() - spec.data_arguments.keys() - labels:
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
    given: Keywords = {k: own for k, own in {"cov": "auto", **keywords}.items() if k not in data}
    options = _checked(Options(**given))
    weights = options.freq_weights, options.sampling_weights
    own = {name: data[name] for name in data.keys() & spec.data_arguments.keys()}
    groups = group_keys(spec, keywords)
    beside = {f"groups of {k} ({i})": key for k in groups for i, key in enumerate(groups[k], 1)}
    request = Request(spec.data_arguments, own, options.missing, *weights)
    return options, request.with_bystanders(beside)


def _checked(options: Options) -> Options:
    is_optax = hasattr(options.solver, "init") and hasattr(options.solver, "update")
    if not is_optax:
        _choose("solver", options.solver, _SOLVERS, "an optax optimizer such as optax.adam(0.05)")
    if options.penalty is not None and not callable(options.penalty):
        _choose("penalty", options.penalty, ("jeffreys",), "a function of the parameters")
    _choose("missing", options.missing, ("raise", "drop", "keep"))
    for name, default, least in _COUNTS:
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
    weight_kind = None if options.freq_weights is None else WeightKind.FREQUENCY
    weight_kind = weight_kind if options.sampling_weights is None else WeightKind.SAMPLING
    cov = checked_kind(options.cov, weight_kind)
    return replace(options, cov=cov, devices=_devices(options.devices))


def _choose(name: str, value: object, choices: tuple[str, ...], other: str = "") -> None:
    if not (isinstance(value, str) and value in choices):
        hint = suggestion(value, choices) if isinstance(value, str) else ""
        allowed = ", ".join(map(repr, choices)) + (other and f" or {other}")
        raise InputError(f"`{name}` must be one of {allowed}, not {value!r}.{hint}")


def _devices(given: object) -> tuple[jax.Device, ...] | None:
    if given is None:
        return None
    devices = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise InputError(f"`devices` takes JAX devices, such as jax.devices(), not {given!r}.")
    return devices
