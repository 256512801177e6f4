"""The result of fitting one dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.infer.source import Source, usable
from mlejax.report.bootstrap import Bootstrap, Influence, bootstrap_of, influence_of
from mlejax.report.derived import Derived, margins_of
from mlejax.report.frames import frame
from mlejax.report.labels import Names
from mlejax.report.plots import FitPlots
from mlejax.report.profiling import Profile, profile_of
from mlejax.report.results import Results
from mlejax.report.summary import Summary, figures, header, number, shown_rows
from mlejax.solve.problem import Step


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Results, FitPlots):
    """Estimates, their errors, and whether to believe them.

    `problems` says what stands in the way of `converged`, `history` is the iteration log,
    and `path` says how the likelihood was evaluated.
    """

    problems: tuple[Problem, ...]
    history: tuple[Step, ...]
    # None for a fit that was loaded from disk. One of a batch makes its source when asked.
    _source: Source | Callable[[], Source] | None = None
    _is_single = True

    def _origin(self, use: str) -> Source:
        return usable(self._source() if callable(self._source) else self._source, use)

    def notice(self) -> str:
        return "\n".join(problem.message for problem in self.problems)

    def profile(self, *labels: str, grid: Any = None, reoptimize: bool = True) -> Profile:
        """The log-likelihood on a grid of one or two parameters, maximised over the others.

        `grid` is the increasing values (a pair of them for two labels), or their number. By
        default it spans a little more than the 99% region. With ``reoptimize=False`` the other
        parameters stay at their estimates, which gives a slice that is narrower than the profile.
        """
        return profile_of(self._origin("`profile`"), self._estimates, labels, grid, reoptimize)

    def margins(
        self,
        fn: Callable[..., Any],
        data: Any = None,
        /,
        *,
        columns: Names = None,
        slopes: Names = None,
        at: Mapping[str, Any] | None = None,
    ) -> Derived:
        """Average marginal effects of the table's columns on `fn`, a prediction for each row.

        Effects go through the formulas, so ``age + I(age**2)`` gives one effect of age. Labels,
        columns in ``C(...)`` and columns of 0 and 1 give contrasts with their first level, unless
        `slopes` names them. `columns` picks some, `at` sets columns to one value in every row,
        and `data` averages over other rows. The errors take the rows as fixed.
        """
        source = self._origin("`margins`")
        return margins_of(source, self._estimates, fn, data, columns, slopes, at or {})

    def bootstrap(
        self,
        n: int = 1000,
        *,
        cluster: Any = None,
        simulate: Callable[..., Any] | None = None,
        seed: int | None = None,
    ) -> Bootstrap:
        """The estimates from `n` resamples of the rows, of clusters, or of a simulator.

        `cluster` is a column or an array. It defaults to the clusters in `cov`; False resamples
        rows even so. `simulate` takes a NumPy generator `rng` (or a JAX `key`), parameters and
        data by name, and returns a dict of new values for some data arguments. `seed` defaults
        to that of the fit. Rows that depend on each other can only be simulated.
        """
        return bootstrap_of(
            self._origin("`bootstrap`"), self._estimates, n, cluster, simulate, seed
        )

    def influence(self, cluster: Any = None) -> Influence:
        """Each row's or cluster's effect on the estimates, to first order and with no refitting.

        `cluster` is as in `bootstrap`. The effect of a row with high leverage is understated.
        """
        return influence_of(self._origin("`influence`"), self._estimates, cluster)

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """The coefficient table, one row for each label, in "pandas", "polars" or "pyarrow"."""
        columns = {name: column[0] for name, column in self._columns(level).items()}
        return frame({"parameter": list(self.names), **columns}, backend, index="parameter")

    def summary(self, level: float = 0.95) -> Summary:
        """Any problems, then the fit's statistics and its coefficient table."""
        notices = [f"{p.kind.replace('_', ' ').capitalize()}: {p.message}" for p in self.problems]
        if not self.converged:
            notices[0] = f"NOT CONVERGED. {notices[0].removeprefix('Not converged: ')}"
        facts = [
            ("Observations", number(self.nobs, ",.0f")),
            ("Parameters", f"{self.nparams:,}"),
            ("Converged", f"{'yes' if self.converged else 'no'}, {self.iterations} iterations"),
            ("Errors", self.cov_type),
            ("Log-likelihood", number(self.loglik, ".6f" if abs(self.loglik) < 1e12 else ".7g")),
            *(
                (name, number(getattr(self, name.lower()), ".8g"))
                for name in ("AIC", "AICc", "BIC")
            ),
        ]
        if self.penalty is not None:
            facts.append(("Penalty", number(self.penalty, ".6f")))
        table = np.stack([column[0] for column in self._columns(level).values()], axis=1)
        shown, more = shown_rows(len(table))
        rows = [self._row(i, table[i]) for i in shown] + [[cell] + [""] * 6 for cell in more]
        return Summary(
            notices, f"Maximum likelihood fit of {self.title}", facts, header(level), rows
        )

    def _row(self, i: int, row: np.ndarray) -> list[str]:
        cause, is_fixed = self._estimates.brief.causes[0, i], self._estimates.fixed[i]
        if is_fixed or cause or row[1] == 0:
            reason = KINDS[cause].replace("_", " ") if cause else "fixed"
            return [self.names[i], number(row[0]), f"({reason})", "", "", "", ""]
        return [self.names[i], *figures(row)]
