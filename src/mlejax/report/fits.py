"""The results of fitting many datasets."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self, SupportsIndex

import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.batch import ManyDatasets
from mlejax.data.checksums import Digest
from mlejax.data.interface import digest_of
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.errors import listing
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.findings import problems_in
from mlejax.fitting.task import Task
from mlejax.report import drawing, estimate_plots
from mlejax.report.archive import Record
from mlejax.report.fit import Fit
from mlejax.report.frames import Frame, frame
from mlejax.report.results import Results
from mlejax.report.storage import add_keys, digest_to_json, problems_to_json
from mlejax.report.summary import Summary, number, shown_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DIGESTS = 10_000  # of single datasets in a file; more would take longer than fitting them


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fits(Results):
    """The members of `Fit`, each with a leading axis of datasets in the order of `keys`.

    ``fits[i]`` is the `Fit` at position `i`, with the messages that explain its `status`.
    """

    keys: np.ndarray
    known_digests: tuple[Digest, ...] = ()  # of each dataset, from a file

    is_single = False

    @classmethod
    def built(cls, task: Task, estimates: Estimates, **members: PyTree) -> Self:
        assert isinstance(task.data, ManyDatasets)
        return cls(**members, task=task, estimates=estimates, keys=task.data.datasets.keys)

    @cached_property
    def status(self) -> np.ndarray:
        """For each dataset: "ok", the gravest kind of problem, or "bad_data"."""
        return self._own(KINDS.astype(object)[self.estimates.worst])

    @cached_property
    def problems(self) -> tuple[tuple[Problem, ...], ...]:
        """For each dataset, its problems. `status` is much quicker to get."""
        return tuple(map(self._problems_of, range(len(self))))

    @property
    def history(self) -> tuple[tuple[()], ...]:
        """Empty for each dataset: a batch keeps only the number of `iterations`."""
        return ((),) * len(self)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> Fit:
        if not isinstance(position, SupportsIndex):
            raise TypeError(
                f"fits[i] takes a position, not {position!r}. To find that of a key, use "
                "fits.keys.tolist().index(key)."
            )
        i = range(len(self))[position]
        digest = self.known_digests[i] if self.known_digests else None
        if digest is None and self.task is None:
            digest = Digest(self.digest.weight_kind)
        return Fit(
            title=f"{self.title} on dataset {self.keys[i]}",
            path=self.path,
            estimates=self.estimates.one(i),
            coding=self.coding,
            task=self.task,
            known_digest=digest,
            problems=self._problems_of(i),
            position=i,
        )

    def _problems_of(self, i: int) -> tuple[Problem, ...]:
        if self.task is None:
            return self.estimates.notes.get(i, ())
        return problems_in(self.task, self.estimates, i)

    def record(self) -> Record:
        record, task, digests = super().record(), self.task, self.known_digests
        record.header.update(result="fits", problems=problems_to_json(self.problems))
        add_keys(record, "keys", self.keys)
        if task is not None and len(self) <= _MOST_DIGESTS and task.watch.is_intact():
            digests = tuple(digest_of(dataset, task.outcomes) for dataset in task.data.parts())
        if digests:
            record.header["samples"] = list(map(digest_to_json, digests))
        return record

    def plot_estimates(
        self,
        label: str,
        *,
        level: float = 0.95,
        truth: float | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """One label's estimates across the datasets, with a line at `truth` if it is given.

        Up to 50 datasets get a row each, with the Wald interval. More give a histogram of the
        estimates, under the normal curve that their median standard error predicts.
        """
        i = drawing.position(self.estimates.layout, label)
        return estimate_plots.plot_estimates(self, self.keys, i, level, truth, ax)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def to_frame(self, backend: str = "pandas") -> Frame:
        """One row for each dataset: its key, status, estimates, errors (``se_``...) and loglik."""
        brief, names = self.estimates.brief, self.names
        columns: dict[str, np.ndarray] = {"key": self.keys, "status": KINDS[self.estimates.worst]}
        found = [(name, brief.values[:, i]) for i, name in enumerate(names)]
        found += [(f"se_{name}", brief.errors[:, i]) for i, name in enumerate(names)]
        for name, column in [*found, ("loglik", self.loglik), ("nobs", self.nobs)]:
            while name in columns:  # a parameter may be called "status" too
                name += "_"
            columns[name] = column
        return frame(columns, backend, index="key")

    def notice(self) -> str:
        """A sentence on the datasets that are not "ok", or nothing if all are."""
        worst = self.estimates.worst
        faulty = np.flatnonzero(worst != 0)
        kinds = KINDS[worst[faulty]]
        counts = []
        for kind in dict.fromkeys(KINDS[np.unique(worst[faulty])].tolist()):
            keys = self.keys[faulty[kinds == kind]]
            counts.append(f"{len(keys):,} {kind} (keys {listing(keys, 3)})")
        if not counts:
            return ""
        return (
            f"{len(faulty):,} of {len(self):,} fits have a problem: {'; '.join(counts)}. "
            "`status` has the kind for each, and fits[i].problems the cause."
        )

    def summary(self, level: float = 0.95) -> Summary:
        """The statuses, and how the estimates spread over the datasets, those on a bound too."""
        brief, has_value, tail = self.estimates.brief, self.estimates.has_value, 50 * (1 - level)

        def row(i: int) -> list[str]:
            values, errors = brief.values[has_value[:, i], i], brief.errors[has_value[:, i], i]
            errors, figures = errors[~np.isnan(errors)], [np.nan] * 6
            if len(values):
                spread = np.percentile(values, [tail, 50, 100 - tail])
                error = np.median(errors) if len(errors) else np.nan
                figures = [values.mean(), values.std(), *spread, error]
            counts = f"{len(values):,}", f"{len(values) - len(errors):,}"
            return [self.names[i], *counts, *(number(f, ".5g") for f in figures)]

        facts = [("Datasets", f"{len(self):,}"), ("Converged", f"{self.converged.sum():,}")]
        facts += [("Observations", number(np.sum(self.nobs), ",.0f")), ("Errors", self.cov_type)]
        quantiles = f"{tail:g}%", "Median", f"{100 - tail:g}%"
        header = ["", "Estimates", "No error", "Mean", "Std. dev.", *quantiles, "Median error"]
        notices, rows = [self.notice()] if self.notice() else [], shown_rows(len(self.names), row)
        title = f"Maximum likelihood fits of {self.title}"
        return Summary(notices, title, facts, header, rows, footnotes=self._footnotes())
