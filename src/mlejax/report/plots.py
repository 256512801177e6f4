"""The `plot_*` methods of results. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mlejax.report import estimate_plots, likelihood_plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class FitPlots:
    def plot_profile(self, *labels: str, level: float = 0.95, ax: Any = None) -> Any:
        """Each profile likelihood with its interval, beside the parabola that Wald errors assume.

        `labels` are parameters or single labels; by default, all that are free. For several
        values, `ax` and the result are arrays with one axes for each.
        """
        return likelihood_plots.plot_profile(self, labels, level, ax)

    def plot_contour(
        self, x: str, y: str, *, levels: Sequence[float] = (0.68, 0.95), ax: "Axes | None" = None
    ) -> "Axes":
        """Joint confidence regions for two labels from the profile, and the Wald ellipses.

        Each region holds both true values with the probability in `levels`, so it is wider
        than the two separate intervals at that level.
        """
        return likelihood_plots.plot_contour(self, x, y, levels, ax)

    def plot_surface(
        self, x: str, y: str, *, reoptimize: bool = False, ax: "Axes | None" = None
    ) -> "Axes":
        """The log-likelihood over two labels, with the steps that the solver took.

        Other parameters stay at their estimates, or with `reoptimize` are maximised at each
        point. The solver moved those too, so its path need not climb this surface.
        """
        return likelihood_plots.plot_surface(self, x, y, reoptimize, ax)

    def plot_coefficients(
        self: Any,
        *,
        params: str | Sequence[str] | None = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """The estimates with their Wald intervals. `mle.plot_coefficients` takes several fits."""
        return estimate_plots.plot_coefficients(self, params=params, level=level, ax=ax)

    def plot_convergence(self, *, ax: "Axes | None" = None) -> "Axes":
        """How far each step in `history` was below the best one, on a log scale."""
        return estimate_plots.plot_convergence(self, ax)


class BatchPlots:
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
        valid estimates, under the normal curve that their median standard error predicts.
        """
        return estimate_plots.plot_estimates(self, label, level, truth, ax)
