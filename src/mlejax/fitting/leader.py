"""One process decides, and the others evaluate what it asks for.

Processes get the same totals, but their linear algebra may round differently. If each took its
own steps, one would sooner or later stop while another waited for it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import jax
import numpy as np

from mlejax.compile.derivatives import Basis, Kind
from mlejax.objective.interface import Objective
from mlejax.objective.processes import all_or_none, exchanged
from mlejax.solve.problem import Batch

T = TypeVar("T")


class _Order(NamedTuple):
    """A call that every process is to make. Samples are numbered, and 0 is all the rows."""

    objective: int
    arguments: tuple[Any, ...]  # of `sums`, or of `sample`
    sample: int | None  # the number of the new one, if the call is to `sample`
    in_use: list[int]


class _Finish(NamedTuple):
    result: Any


def decided_once(problems: Batch, work: Callable[[Batch], T]) -> T:
    """``work(problems)``, which only the first process runs. Its result must be picklable."""
    if not problems.objective.spans_processes:
        return work(problems)
    with all_or_none():
        if jax.process_index() > 0:
            return _follow(problems.objective)
        leader = _Leader(problems.objective, count(), WeakValueDictionary())
        exchanged(_Finish(result := work(replace(problems, objective=leader))))
        return result


def _follow(objective: Objective) -> Any:
    known: dict[int, Any] = {0: objective}
    message: Any
    while isinstance(message := exchanged(None)[0], _Order):
        known = {number: known[number] for number in message.in_use}
        if message.sample is None:
            known[message.objective].sums(*message.arguments)
        else:
            known[message.sample] = known[message.objective].sample(*message.arguments)
    return message.result


class _Leader(Objective):
    """`inner` in the first process, which tells the others of each call before it makes it."""

    spans_processes = True

    def __init__(
        self, inner: Objective, numbers: Iterator[int], in_use: "WeakValueDictionary[int, _Leader]"
    ) -> None:
        self.inner, self.cost, self.rows = inner, inner.cost, inner.rows
        self.is_on_device, self.absorbs_zeros = inner.is_on_device, inner.absorbs_zeros
        self._numbers, self._in_use = numbers, in_use
        self.number = 0

    def sums(
        self, kind: Kind, x: np.ndarray, datasets: np.ndarray, basis: Basis, absorb_zeros: bool
    ) -> np.ndarray:
        arguments = kind, x, datasets, basis, absorb_zeros
        exchanged(_Order(self.number, arguments, None, [0, *self._in_use]))
        return self.inner.sums(*arguments)

    def sample(self, count: int, rng: np.random.Generator) -> Objective | None:
        number = 1 + next(self._numbers)
        exchanged(_Order(self.number, (count, rng), number, [0, *self._in_use]))
        if (inner := self.inner.sample(count, rng)) is None:
            return None
        part = self._in_use[number] = _Leader(inner, self._numbers, self._in_use)
        part.number, part.absorbs_zeros = number, self.absorbs_zeros
        return part

    def term_blocks(self, x: np.ndarray, dataset: int = 0) -> Iterator[np.ndarray]:
        raise NotImplementedError("the first process has only its own rows")
