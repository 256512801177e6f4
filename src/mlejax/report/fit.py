"""The result of fitting one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.batch import ManyDatasets
from mlejax.data.checksums import Digest
from mlejax.data.interface import digest_of
from mlejax.diagnose.messages import Problem
from mlejax.diagnose.verdict import KINDS, Cause
from mlejax.errors import InputError
from mlejax.fitting.estimates import Estimates
from mlejax.fitting.findings import problems_in
from mlejax.fitting.task import Task
from mlejax.fitting.unchanged import require_intact, require_unchanged
from mlejax.fitting.variants import one_of
from mlejax.infer.rank import RANK_DEFICIENT
from mlejax.parameters.layout import Labels
from mlejax.parameters.specification import Function
from mlejax.report import estimate_plots, likelihood_plots
from mlejax.report.archive import Record
from mlejax.report.bootstrap import Bootstrap, Influence, bootstrap_of, influence_of
from mlejax.report.derived import Derived, margins_of
from mlejax.report.frames import Frame, frame
from mlejax.report.mixed import RandomEffect
from mlejax.report.profiling import Grid, Profile, profile_of
from mlejax.report.results import Figure, Results
from mlejax.report.storage import add_effects, add_history, problems_to_json
from mlejax.report.summary import Summary, figures, header, number, shown_rows, wald_columns
from mlejax.solve.problem import Step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Results):
    """Estimates, their errors, and whether to believe them.

    `problems` says what stands in the way of `converged`, `history` is the iteration log,
    and `path` says how the likelihood was evaluated.
    """

    problems: tuple[Problem, ...]
    position: int | None = None  # among the datasets, if the `task` is that of a batch

    is_single = True

    # These methods are written and documented in their own modules.
    plot_profile = likelihood_plots.plot_profile
    plot_contour = likelihood_plots.plot_contour
    plot_surface = likelihood_plots.plot_surface
    plot_convergence = estimate_plots.plot_convergence

    @classmethod
    def built(cls, task: Task, estimates: Estimates, **members: PyTree) -> "Fit":
        members.update(task=task, estimates=estimates, problems=problems_in(task, estimates, 0))
        if (integration := task.integration) is None:
            return Fit(**members)
        return MixedFit(
            **members,
            quadrature=integration.rules[0] if integration.factors else None,
            reml=tuple(task.layout.names[i] for i in integration.coefficients),
            groups={name: integration.groupings[name].count for name in task.spec.random},
        )

    def unchanged_task(self, use: str) -> Task:
        if self.task is None or self.position is None:
            return super().unchanged_task(use)
        if self.estimates.worst[0] == Cause.BAD_DATA:
            raise InputError(f"This dataset could not be fitted. {self.problems[0].message}")
        require_intact(self.task, use)
        require_unchanged(self._own_task, self.estimates, use)
        return self._own_task

    @cached_property
    def _own_task(self) -> Task:
        assert self.task is not None and self.position is not None
        return one_of(self.task, self.position)

    def _fresh_digest(self, task: Task) -> Digest:
        if self.position is None or not isinstance(task.data, ManyDatasets):
            return task.digest()
        return digest_of(task.data.datasets.one(self.position), task.outcomes)

    def _with(self, task: Task, estimates: Estimates) -> Self:
        kept = (problem for problem in self.problems if problem.kind != RANK_DEFICIENT)
        new = (problem for problem in estimates.notes.get(0, ()) if problem.kind == RANK_DEFICIENT)
        return replace(self, task=task, estimates=estimates, problems=(*kept, *new), position=None)

    @property
    def history(self) -> tuple[Step, ...]:
        return self.estimates.history

    def record(self) -> Record:
        record = super().record()
        record.header.update(result="fit", problems=problems_to_json([self.problems]))
        add_history(record, self.history)
        return record

    def notice(self) -> str:
        return "\n".join(problem.message for problem in self.problems)

    def profile(self, *labels: str, grid: Grid = None, reoptimize: bool = True) -> Profile:
        """The log-likelihood on a grid of one or two parameters, maximised over the others.

        `grid` is the increasing values (a pair of them for two labels), or their number. By
        default it spans a little more than the 99% region. With ``reoptimize=False`` the other
        parameters stay at their estimates, which gives a slice that is narrower than the profile.
        """
        return profile_of(self, labels, grid, reoptimize)

    def margins(
        self,
        fn: Function,
        data: PyTree = None,
        /,
        *,
        columns: Labels = None,
        slopes: Labels = None,
        at: Mapping[str, PyTree] | None = None,
    ) -> Derived:
        """Average marginal effects of the table's columns on `fn`, a prediction for each row.

        Effects go through the formulas, so ``age + I(age**2)`` gives one effect of age. Labels,
        columns in ``C(...)`` and columns of 0 and 1 give contrasts with their first level, unless
        `slopes` names them. `columns` picks some, `at` sets columns to one value in every row,
        and `data` averages over other rows. The errors take the rows as fixed. After a fit with
        `unit`, an effect is that of changing one row of its unit, such as one offer's own price.
        """
        return margins_of(self, fn, data, columns, slopes, at or {})

    def bootstrap(
        self,
        n: int = 1000,
        *,
        cluster: PyTree = None,
        simulate: Function | None = None,
        seed: int | None = None,
    ) -> Bootstrap:
        """The estimates from `n` resamples of the rows, of clusters, or of a simulator.

        `cluster` is a column or an array. It defaults to the design in `cov`; False resamples
        rows even so. `simulate` takes a NumPy generator `rng` (or a JAX `key`), parameters and
        data by name, and returns a dict of new values for some data arguments. `seed` defaults
        to that of the fit. Rows that depend on each other can only be simulated.
        """
        return bootstrap_of(self, n, cluster, simulate, seed)

    def influence(self, cluster: PyTree = None) -> Influence:
        """Each row's or cluster's effect on the estimates, to first order and with no refitting.

        `cluster` is as in `bootstrap`. The effect of a row with high leverage is understated.
        """
        return influence_of(self.unchanged_task("`influence`"), self.estimates, cluster)

    def plot_coefficients(
        self, *, params: Labels = None, level: float = 0.95, ax: "Axes | None" = None
    ) -> "Axes":
        """The estimates with their Wald intervals. `mle.plot_coefficients` takes several fits."""
        return estimate_plots.plot_coefficients(self, params=params, level=level, ax=ax)

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        brief, limits = self.estimates.brief, self.estimates.wald_limits(level)
        return wald_columns(brief.values[0], brief.errors[0], limits[0], self.estimates.can_be_zero)

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Frame:
        """The coefficient table, one row for each label, in "pandas", "polars" or "pyarrow"."""
        return frame({"parameter": list(self.names), **self._columns(level)}, backend, "parameter")

    def summary(self, level: float = 0.95) -> Summary:
        """Any problems, then the fit's statistics and its coefficient table."""
        notices = [f"{p.kind.replace('_', ' ').capitalize()}: {p.message}" for p in self.problems]
        if not self.converged and self.estimates.worst[0] != Cause.NO_VARIANCE:
            notices[0] = f"NOT CONVERGED. {notices[0].removeprefix('Not converged: ')}"
        facts = [
            ("Observations", number(self.nobs, ",.0f")),
            ("Parameters", f"{self.nparams:,}"),
            ("Converged", f"{'yes' if self.converged else 'no'}, {self.iterations} iterations"),
            ("Errors", self.cov_type),
            ("Log-likelihood", number(self.loglik, ".6f" if abs(self.loglik) < 1e12 else ".7g")),
        ]
        for name in "AIC", "AICc", "BIC":
            facts.append((name, number(getattr(self, name.lower()), ".8g")))
        if self.penalty is not None:
            facts.append(("Penalty", number(self.penalty, ".6f")))
        table = np.stack(list(self._columns(level).values()), axis=1)
        rows = shown_rows(len(table), lambda i: self._row(i, table[i]))
        title = f"Maximum likelihood fit of {self.title}"
        return Summary(notices, title, facts, header(level), rows, footnotes=self._footnotes())

    def _row(self, i: int, row: np.ndarray) -> list[str]:
        cause, is_fixed = self.estimates.brief.causes[0, i], self.estimates.fixed[i]
        if is_fixed or cause or row[1] == 0:
            reason = KINDS[cause].replace("_", " ") if cause else "fixed"
            return [self.names[i], number(row[0]), f"({reason})", "", "", "", ""]
        return [self.names[i], *figures(row)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedFit(Fit):
    """A `Fit` whose likelihood was integrated, or summed by group.

    `quadrature` is the number of points used for each random effect (1 for Laplace, None
    without any), `reml` holds the labels that were integrated out, and `groups` counts the
    groups of each random effect.
    """

    quadrature: int | None
    reml: tuple[str, ...]
    groups: dict[str, int]
    known_effects: dict[str, RandomEffect] | None = None  # from a file

    @cached_property
    def random_effects(self) -> dict[str, RandomEffect]:
        """The conditional modes and their errors, by the name of the random effect."""
        if self.known_effects is not None:
            return self.known_effects
        task = self.unchanged_task("`random_effects`")
        assert task.integration is not None
        found = task.integration.effects(task.data.example, self.estimates.brief.values[0])
        return {name: RandomEffect(*own) for name, own in found.items()}

    @property
    def converged(self) -> Figure:
        is_inaccurate = any(problem.kind == "not_converged" for problem in self.problems)
        return super().converged and not is_inaccurate

    def record(self) -> Record:
        record = super().record()
        record.header["integration"] = {
            "quadrature": None if self.quadrature is None else int(self.quadrature),
            "reml": list(self.reml),
            "groups": self.groups,
            "effects": list(self.random_effects),
        }
        add_effects(record, self.random_effects)
        return record

    def summary(self, level: float = 0.95) -> Summary:
        plain = super().summary(level)
        facts = [(f"Groups of {name}", f"{count:,}") for name, count in self.groups.items()]
        if self.quadrature:
            method = "Laplace" if self.quadrature == 1 else f"{self.quadrature} adaptive points"
            facts.append(("Integration", method))
        title = f"REML fit of {self.title}" if self.reml else plain.title
        return replace(plain, title=title, facts=[*plain.facts, *facts])
