"""The result of fitting one dataset."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS
from mlejax.infer.source import Source
from mlejax.report.frames import frame
from mlejax.report.results import Results
from mlejax.report.summary import Summary, number, shown_rows
from mlejax.solve.problem import Step


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Results):
    """Estimates, their errors, and whether to believe them.

    `problems` says what stands in the way of `converged`, `history` is the iteration log,
    and `path` says how the likelihood was evaluated.
    """

    problems: tuple[Problem, ...]
    history: tuple[Step, ...]
    _source: Source | None = None  # None for a fit that was loaded from disk
    _is_single = True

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
        header = [
            "",
            "Estimate",
            "Std. error",
            "z",
            "P>|z|",
            f"[{100 * level:g}% conf.",
            "interval]",
        ]
        table = np.stack([column[0] for column in self._columns(level).values()], axis=1)
        shown, more = shown_rows(len(table))
        rows = [self._row(i, table[i]) for i in shown] + [[cell] + [""] * 6 for cell in more]
        return Summary(notices, f"Maximum likelihood fit of {self.title}", facts, header, rows)

    def _row(self, i: int, figures: np.ndarray) -> list[str]:
        cause, is_fixed = self._estimates.brief.causes[0, i], self._estimates.fixed[i]
        if is_fixed or cause or figures[1] == 0:
            reason = KINDS[cause].replace("_", " ") if cause else "fixed"
            return [self.names[i], number(figures[0]), f"({reason})", "", "", "", ""]
        styles = (".7g", ".7g", ".2f", ".3f", ".7g", ".7g")
        return [self.names[i], *map(number, figures, styles)]
