"""The results of fitting many datasets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, SupportsIndex

import numpy as np

from mlejax.data.digest import Digest, Sample
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.errors import listing
from mlejax.infer.source import Source, Sources, usable
from mlejax.report.fit import Fit
from mlejax.report.frames import frame
from mlejax.report.plots import BatchPlots
from mlejax.report.results import Results
from mlejax.report.summary import Summary, number, shown_rows


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Results, BatchPlots):
    """The members of `Fit`, each with a leading axis of datasets in the order of `keys`.

    ``fits[i]`` is the `Fit` at position `i`, with the messages that explain its `status`.
    """

    keys: np.ndarray
    _problems_of: Callable[[int], tuple[Problem, ...]]
    _sample_of: Callable[[int], Sample | Digest]
    _source: Sources | None = None  # None for results that were loaded from disk
    _is_single = False

    def _origin(self, use: str) -> Sources:
        return usable(self._source, use)

    @cached_property
    def status(self) -> np.ndarray:
        """For each dataset: "ok", the gravest kind of problem, or "bad_data"."""
        return self._own(KINDS.astype(object)[self._estimates.worst])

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
        title, estimates = f"{self.title} on dataset {self.keys[i]}", self._estimates.one(i)

        @cache
        def source() -> Source:
            origin = self._origin("This")
            return origin.one(i, origin.cov)

        own = estimates, self._sample_of(i), self._problems_of(i), (), source
        return Fit(title, self.path, self.cov_type, *own)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def to_frame(self, backend: str = "pandas") -> Any:
        """One row for each dataset: its key, status, estimates, errors (``se_``...) and loglik."""
        brief, names = self._estimates.brief, self.names
        columns: dict[str, Any] = {"key": self.keys, "status": KINDS[self._estimates.worst]}
        found = [(name, brief.values[:, i]) for i, name in enumerate(names)]
        found += [(f"se_{name}", brief.errors[:, i]) for i, name in enumerate(names)]
        for name, column in [*found, ("loglik", self.loglik), ("nobs", self.nobs)]:
            while name in columns:  # a parameter may be called "status" too
                name += "_"
            columns[name] = column
        return frame(columns, backend, index="key")

    def notice(self) -> str:
        """A sentence on the datasets that are not "ok", or nothing if all are."""
        worst = self._estimates.worst
        faulty = np.flatnonzero(worst)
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
        """The statuses, and how the valid estimates are spread over the datasets."""
        brief, tail = self._estimates.brief, 50 * (1 - level)
        facts = [("Datasets", f"{len(self):,}"), ("Converged", f"{self.converged.sum():,}")]
        facts += [("Observations", number(np.sum(self.nobs), ",.0f")), ("Errors", self.cov_type)]
        header = [
            "",
            "Valid",
            "Mean",
            "Std. dev.",
            f"{tail:g}%",
            "Median",
            f"{100 - tail:g}%",
            "Median error",
        ]
        shown, more = shown_rows(len(self.names))
        rows = []
        for i in shown:
            valid = (brief.causes[:, i] == 0) & self._estimates.is_maximum
            values, figures = brief.values[valid, i], [np.nan] * 6
            if valid.any():
                spread = np.percentile(values, [tail, 50, 100 - tail])
                figures = [values.mean(), values.std(), *spread, np.median(brief.errors[valid, i])]
            rows.append([self.names[i], f"{valid.sum():,}", *(number(f, ".5g") for f in figures)])
        rows += [[cell] + [""] * 7 for cell in more]
        notices = [self.notice()] if self.notice() else []
        return Summary(notices, f"Maximum likelihood fits of {self.title}", facts, header, rows)
