"""Many datasets as `Data`, and any one of them by itself."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.checksums import Checksums, Digest
from mlejax.data.codes import Codings, recoded, recoded_leaves
from mlejax.data.column import Column
from mlejax.data.datasets import Datasets, all_values, unusable
from mlejax.data.grouping import dense_codes, require_group_labels
from mlejax.data.interface import FILL_IN, Data, OneDataset
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Ragged, WeightKind, labelled
from mlejax.data.table import Shared
from mlejax.errors import InputError


@dataclass(frozen=True, eq=False)
class ManyDatasets(Data):
    """The `example` is the longest dataset that can be fitted."""

    datasets: Datasets
    by: PyTree = None
    _columns: dict[str, Column] = field(default_factory=dict, init=False)

    @property
    def count(self) -> int:
        return len(self.datasets.keys)

    @property
    def has_dropped(self) -> bool:
        return self.datasets.dropped

    @cached_property
    def has_nonfinite(self) -> np.ndarray:
        """For each dataset, whether it holds NaN or infinity that the function is not to see."""
        return unusable(self.datasets) & (self.request.missing != "keep")

    def parts(self) -> Iterator[Dataset]:
        return map(self.datasets.one, range(self.count))

    def nobs(self, terms: np.ndarray) -> np.ndarray:
        weights, omitted = self.datasets.stacked.weights, self.datasets.omitted
        if weights is None and omitted is None:
            return terms
        counts = np.ones(()) if weights is None else np.asarray(all_values(weights))
        if self.example.weight_kind != WeightKind.FREQUENCY:
            counts = counts > 0
        counts = np.nan_to_num(counts, posinf=0)
        if isinstance(weights, Ragged):
            totals = np.diff(np.r_[0, np.cumsum(counts)][weights.offsets])
            return terms * totals / np.maximum(np.diff(weights.offsets), 1)
        return terms * np.mean(counts if omitted is None else counts * ~omitted, axis=1)

    def digest(self, outcomes: Collection[str]) -> Digest:
        stacked, kept = self.datasets.stacked, self.datasets.kept
        arrays = {label: all_values(leaf) for label, leaf in labelled(stacked.unshared).items()}
        weights = None if stacked.weights is None else all_values(stacked.weights)
        sums = Checksums.of(arrays, weights)
        return sums.digest(stacked.weight_kind, None if kept is None else kept.values, outcomes)

    def locate(self, rows: np.ndarray, dataset: int = 0) -> np.ndarray:
        kept = self.datasets.kept
        if kept is None or self.datasets.omitted is not None:
            return rows
        return kept[dataset][rows % len(kept[dataset])]

    def recoded(self, codings: Codings) -> Self:
        own = self.datasets
        with_nulls = recoded_leaves(own.with_nulls, own.stacked, codings)
        datasets = replace(own, stacked=recoded(own.stacked, codings), with_nulls=with_nulls)
        return replace(self, datasets=datasets, example=recoded(self.example, codings))

    def one(self, i: int) -> "OneOfMany":
        return OneOfMany(self.reader, self.request, self.datasets.one(i), self, i)

    def joined(self, given: PyTree, name: str) -> Column:
        """Each dataset's rows of a column or an array, one after another, before any dropping."""
        if isinstance(given, str) and given in self._columns:
            return self._columns[given]
        stored = self.reader.named(given) if isinstance(given, str) else given
        is_shared = isinstance(stored, Shared)
        is_shared |= isinstance(given, str) and isinstance(self.reader.data, Shared)
        column, groups = self.reader.column(given, name, is_shared), self.datasets.groups
        if is_shared:
            rows = len(column.values)
            column = column.take(np.tile(np.arange(rows), self.count))
            column = replace(column, offsets=rows * np.arange(self.count + 1))
        elif groups is not None and column.values.shape[:1] == (groups.rows,):
            column = column if groups.order is None else column.take(groups.order)
            column = replace(column, offsets=groups.offsets)
        elif groups is None and column.offsets is None and column.values.ndim > 1:
            count, rows, *rest = column.values.shape
            column = replace(column.reshape((-1, *rest)), offsets=rows * np.arange(count + 1))
        if column.offsets is None or len(column.offsets) != self.count + 1:
            raise InputError(
                f"{column.name} needs one value for each row of each of the {self.count:,} "
                f"datasets, but has shape {column.values.shape}."
            )
        return self._columns.setdefault(given, column) if isinstance(given, str) else column

    def codes(self, given: PyTree, role: str) -> Ragged:
        """For each dataset, a code for each of its fitted rows."""
        column, kept = self.joined(given, f"the {role}s"), self.datasets.kept
        offsets = np.asarray(column.offsets)
        if kept is not None:
            rows = kept.values + np.repeat(offsets[:-1], np.diff(kept.offsets))
            column, offsets = column.take(rows), kept.offsets
        require_group_labels(column, role, FILL_IN)
        return Ragged(dense_codes(np.asarray(column.values)), offsets)

    def beside_terms(self, codes: np.ndarray, dataset: int) -> np.ndarray:
        """One dataset's `codes`, with a 0 for each row that stays in place at a weight of 0."""
        if self.datasets.omitted is None:
            return codes
        spread = np.zeros(self.datasets.omitted.shape[1], int)
        spread[~self.datasets.omitted[dataset]] = codes
        return spread


@dataclass(frozen=True, eq=False)
class OneOfMany(OneDataset):
    batch: ManyDatasets
    position: int

    def again(self, values: list[PyTree]) -> Self:
        return replace(self, batch=self.batch.again([]))

    def whole_column(self, given: PyTree, name: str) -> Column:
        if not isinstance(given, str):
            return Reader(None).column(given, name)
        column = self.batch.joined(given, name)
        first, stop = np.asarray(column.offsets)[self.position : self.position + 2]
        return replace(column.take(slice(first, stop)), offsets=None)

    def column(self, given: PyTree, name: str) -> Column:
        column, kept = self.whole_column(given, name), self.example.kept
        return column if kept is None or len(column.values) == len(kept) else column.take(kept)
