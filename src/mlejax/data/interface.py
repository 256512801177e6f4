"""The one interface through which fitting and inference see data, however it is held."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from narwhals import dependencies as installed

from mlejax.arrays import PyTree
from mlejax.data.checksums import Checksums, Digest
from mlejax.data.codes import Codings, recoded
from mlejax.data.column import Column
from mlejax.data.grouping import Grouping, require_group_labels
from mlejax.data.reader import Reader
from mlejax.data.records import Dataset, Request
from mlejax.errors import InputError

FILL_IN = "Fill it in, or remove those rows."


@dataclass(frozen=True, eq=False)
class Data(ABC):
    """What one reading of the user's data gave."""

    reader: Reader
    request: Request
    example: Dataset  # some rows or all of them, with the codes and columns that hold for all

    is_traced: ClassVar[bool] = False

    @property
    def count(self) -> int | None:
        """The number of datasets, if this is a batch of them."""
        return None

    @property
    def has_dropped(self) -> bool:
        return self.example.kept is not None

    @abstractmethod
    def parts(self) -> Iterator[Dataset]:
        """All the rows: at once, a chunk at a time, or a dataset at a time."""

    @abstractmethod
    def nobs(self, terms: np.ndarray) -> np.ndarray:
        """The observations that each dataset's traced `terms` stand for."""

    @abstractmethod
    def digest(self, outcomes: Collection[str]) -> Digest:
        """`outcomes` are the labels of the leaves that the likelihood is a density of."""

    @abstractmethod
    def locate(self, rows: np.ndarray, dataset: int = 0) -> np.ndarray:
        """Positions among the terms, as positions in the data before any rows were dropped."""

    def recoded(self, codings: Codings) -> Self:
        return replace(self, example=recoded(self.example, codings))

    def again(self, values: list[PyTree]) -> Self:
        """Ready to read `values`, which are given after the fit, for the same rows."""
        return replace(self, reader=self.reader.again(values))

    def realistic(self) -> Dataset:
        """Rows on which to try the function out."""
        return self.example

    def surveyed(self) -> Self:
        """With whatever only a pass over the rows can tell."""
        return self


@dataclass(frozen=True, eq=False)
class OneDataset(Data):
    """Rows in memory. The `example` is all of them."""

    def parts(self) -> Iterator[Dataset]:
        yield self.example

    def nobs(self, terms: np.ndarray) -> np.ndarray:
        return terms * self.example.mean_count

    def digest(self, outcomes: Collection[str]) -> Digest:
        return digest_of(self.example, outcomes)

    def locate(self, rows: np.ndarray, dataset: int = 0) -> np.ndarray:
        return self.example.locate(rows)

    def whole_column(self, given: PyTree, name: str) -> Column:
        """A column of the table or an array, with the rows that were dropped too."""
        return self.reader.column(given, name)

    def column(self, given: PyTree, name: str) -> Column:
        """The fitted rows of a column, or of an array that has all the rows or just those."""
        column, kept = self.whole_column(given, name), self.example.kept
        if kept is None or not column.values.ndim:
            return column
        if len(column.values) == self.example.length:
            return column.take(kept)
        _, index = self.reader.indexes.get(self.example.length, ("", None))
        is_series = installed.is_pandas_series(given) and len(given) == len(kept)
        if is_series and index is not None and not index[kept].equals(given.index):
            raise InputError(
                f"The pandas index of {name} is not that of the fitted rows. Align it with "
                ".reindex, or name a column of the table."
            )
        return column

    def grouping(self, keys: list[PyTree], role: str, advice: str = FILL_IN) -> Grouping:
        """The fitted rows by the combinations of some columns. `role` names them in messages."""
        columns, kept = [self.column(key, f"the {role}s") for key in keys], self.example.kept
        for column in columns:
            is_fitted = kept is not None and column.values.shape == kept.shape
            require_group_labels(column, role, advice, kept if is_fitted else None)
        if len({len(column.values) for column in columns}) > 1:
            raise InputError(f"The columns that label the {role}s differ in length.")
        return Grouping.of(columns)


def digest_of(dataset: Dataset, outcomes: Collection[str]) -> Digest:
    sums = Checksums.of(dataset.with_rows, dataset.weights)
    return sums.digest(dataset.weight_kind, dataset.kept, outcomes)
