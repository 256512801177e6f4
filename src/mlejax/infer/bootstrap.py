"""The bootstrap's draws and intervals, and the influence of rows, which BCa intervals use."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import scipy

from mlejax.arrays import PyTree
from mlejax.data.grouping import wrong_length
from mlejax.data.records import Dataset, WeightKind
from mlejax.errors import InputError, listing
from mlejax.fitting.checks import Use, require, require_same_function
from mlejax.fitting.cov_options import Cluster, Survey
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.maximise import maximise
from mlejax.fitting.starts import read_only
from mlejax.fitting.task import Task
from mlejax.fitting.variants import Weights, reweighted, simulated
from mlejax.infer.score_variance import cluster_totals, score_passes
from mlejax.parameters.specification import Function, chosen_arguments

_RUN_VALUES, _LONGEST_RUN = 2**14, 32
_SIMULATED_VALUES = 2**24  # that are held at once


class Draws(NamedTuple):
    values: np.ndarray  # (draws, natural values)
    worst: np.ndarray  # each one's gravest `Cause`


def resampled_draws(
    task: Task, estimates: Estimates, groups: Cluster | None, count: int, seed: int
) -> Draws:
    """The estimates under `count` resamples of the rows, or of the clusters in `groups`."""
    try:
        require(task, Use("Resampling rows", moves_rows=task.integration is None))
        if (terms := task.parts[0].likelihood.terms).samples > 1:
            raise InputError("Resampling rows needs one sample, but the function returns several.")
    except InputError as error:
        raise InputError(f"{error} Or bootstrap from a model, with `simulate`.") from None
    rows, codes = terms.shapes[0][0], None if groups is None else groups.groups[0]
    if codes is not None and len(codes) != rows:
        raise wrong_length(len(codes), rows)
    if codes is not None and not codes.any():
        raise InputError("The bootstrap needs at least two clusters, but all rows are in one.")
    if isinstance(groups, Survey):
        own = np.ones(rows) if task.weights is None else task.weights
        weights = _rescaled_weights(groups, own, seed)
    else:
        weights = resampling_weights(rows, task.weights, task.weight_kind, codes, seed)
    return _draws(reweighted(task, estimates, weights, count))


def simulated_draws(
    task: Task, estimates: Estimates, simulate: Function, count: int, seed: int
) -> Draws:
    """The estimates on `count` datasets in which `simulate` has replaced some arguments."""
    if not callable(simulate):
        raise InputError("`simulate` must be a function of `rng`, the parameters and the data.")
    require_same_function(task)
    dataset = task.data.example
    given = read_only(dataset.arguments) | task.layout.nested(estimates.brief.values[0])
    names = {**given, **task.spec.random, "rng": None, "key": None}
    wanted = chosen_arguments(simulate, names, "`simulate`")

    def draw(number: int) -> dict[str, PyTree]:
        own: dict[str, object] = {"rng": (rng := generator(seed, number))}
        for name, effect in task.spec.random.items():
            if task.integration and name in wanted:  # new effects, with each row's own in its place
                groups = task.integration.groupings[name]
                shape = (groups.count, effect.size) if effect.size else (groups.count,)
                own[name] = rng.normal(size=shape)[groups.codes]
        if "key" in wanted and "key" not in given:
            own["key"] = jax.random.fold_in(jax.random.key(seed), number)
        return _checked(simulate(**{name: (own | given)[name] for name in wanted}), dataset)

    step = max(1, _SIMULATED_VALUES // sum(leaf.size for leaf in jax.tree.leaves(draw(0))))
    found = []
    for numbers in np.array_split(np.arange(count), -(-count // step)):
        stacked = jax.tree.map(lambda *each: np.stack(each), *map(draw, numbers.tolist()))
        found.append(_draws(simulated(task, estimates, stacked, len(numbers))))
    return Draws(*map(np.concatenate, zip(*found, strict=True)))


def _draws(task: Task) -> Draws:
    _, estimates = maximise(task)
    return Draws(estimates.brief.values, estimates.worst)


def _checked(drawn: PyTree, dataset: Dataset) -> dict[str, PyTree]:
    if not isinstance(drawn, Mapping) or not drawn or drawn.keys() - dataset.arguments.keys():
        raise InputError(
            "`simulate` must return a dict with new values for some of the data arguments, "
            f"which are {listing(list(dataset.arguments))}."
        )
    for name, tree in drawn.items():
        new, old = (jax.tree.map(np.shape, own) for own in (tree, dataset.arguments[name]))
        if new != old:
            raise InputError(f"`simulate` gave {name!r} the shape {new}, but the data has {old}.")
    return jax.tree.map(np.asarray, dict(drawn))


def _rescaled_weights(design: Survey, weights: np.ndarray, seed: int) -> Weights:
    """Rao and Wu's bootstrap: m - 1 of the m units of each stratum, rescaled to its variance."""
    strata, order = design.strata, np.argsort(design.strata, kind="stable")
    sizes = np.bincount(strata)
    sampled, firsts = sizes[strata], np.cumsum(sizes) - sizes
    spread = np.sqrt(1.0 if design.population is None else 1 - sampled / design.population)
    picked = np.repeat(np.arange(len(sizes)), sizes - 1)  # the stratum of each pick

    def drawn(number: int) -> np.ndarray:
        picks = order[firsts[picked] + generator(seed, number).integers(sizes[picked])]
        counts = np.bincount(picks, minlength=len(strata)) * sampled / np.maximum(sampled - 1, 1)
        return (1 + spread * (counts - 1))[design.groups[0]] * weights

    return lambda draws: np.array(list(map(drawn, draws)))


def generator(seed: int, draw: int) -> np.random.Generator:
    """A stream for each number, so that a draw is the same in any batch and on any device."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(draw),)))


def resampling_weights(
    rows: int, weights: np.ndarray | None, kind: str | None, codes: np.ndarray | None, seed: int
) -> Weights:
    """How often each row is drawn, times its own weight. With `codes`, whole clusters are drawn."""
    own = np.ones(rows) if weights is None else weights
    units = np.arange(rows) if codes is None else codes
    size, present = int(units.max()) + 1, np.unique(units[own > 0])
    run = int(np.clip(_RUN_VALUES // rows, 1, _LONGEST_RUN))

    def drawn(number: int) -> np.ndarray:
        """The weights of a run of draws, which share a generator because making one is slow."""
        rng = generator(seed, number)
        if codes is None and kind == WeightKind.FREQUENCY:
            return rng.multinomial(int(own.sum()), own / own.sum(), size=run)
        picks = rng.integers(len(present), size=(run, len(present)))
        picks = (picks if len(present) == size else present[picks]) + size * np.arange(run)[:, None]
        counts = np.bincount(picks.ravel(), minlength=run * size).reshape(run, size)
        counts = counts if codes is None else counts[:, codes]
        return counts if weights is None else counts * weights

    def of_draws(draws: np.ndarray) -> np.ndarray:
        found, (numbers, places) = np.empty((len(draws), rows)), np.divmod(draws, run)
        for number in np.unique(numbers):
            found[numbers == number] = drawn(number)[places[numbers == number]]
        return found

    return of_draws


def influences(
    task: Task, estimates: Estimates, cluster: Cluster | None
) -> tuple[np.ndarray, np.ndarray]:
    """To first order, what each row or cluster adds to each estimate; and how many there are of it.

    A row with a frequency weight stands for that many observations, each with this influence.
    """
    verdict = estimates.details()[0]
    x, size = verdict.point.x, verdict.point.x.shape[1]
    with np.errstate(all="ignore"):
        pieces = next(score_passes(task, task.batches[0], x, cluster))()
        if cluster is not None:
            totals = cluster_totals(pieces, size)
            copies = np.ones(len(totals))
        else:
            parts = [(scores.dense(), scores.weights) for scores, _ in pieces]
            totals, copies = map(np.concatenate, zip(*parts, strict=True))
            if task.weight_kind != WeightKind.FREQUENCY:
                totals, copies = totals * copies[:, None], np.ones(len(copies))
        totals[:, np.diag(verdict.covariance[0]) == 0] = 0.0
        changes = totals @ (verdict.covariance[0] @ estimates.layout.jacobian(x[0]).T)
    return np.where(np.isnan(estimates.brief.errors), np.nan, changes), copies


def acceleration(changes: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The BCa constant: a sixth of the skewness of the total influence."""
    centred = changes - copies @ changes / copies.sum()
    variance = copies @ centred**2
    return copies @ centred**3 / (6 * np.where(variance == 0, np.inf, variance) ** 1.5)


def bca_limits(values: np.ndarray, estimate: np.ndarray, skew: np.ndarray, z: float) -> np.ndarray:
    """(natural values, 2): percentiles of the draws, moved for their bias and skewness."""
    below = ((values < estimate).sum(0) + (values == estimate).sum(0) / 2) / len(values)
    bias = scipy.special.ndtri(below.clip(0.5 / len(values), 1 - 0.5 / len(values)))[:, None]
    shifted = bias + np.array([-z, z])
    shares = scipy.special.ndtr(bias + shifted / np.maximum(1 - skew[:, None] * shifted, 1e-9))
    limits = np.full(shares.shape, np.nan)
    for i in np.flatnonzero(np.isfinite(shares).all(1)):
        limits[i] = np.quantile(values[:, i], shares[i])
    return limits
