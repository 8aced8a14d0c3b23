"""An experiment on a regression target whose conditional distribution is multimodal."""

import numpy as np

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult, replace_legend_with_title
from docs.gallery.runner import ConfigRunner
from nntrain.dataset import Array
from nntrain.report.plots import fits

NOISE_HALF_WIDTH = 0.1
# The two stationary points of x + 0.3 sin(2 pi x), which separate the three branches of its inverse.
BRANCH_BOUNDARIES = 0.5 + np.array([-1, 1]) * np.arccos(1 / (0.6 * np.pi)) / (2 * np.pi)


def run_inverse_problem(runner: ConfigRunner) -> ExperimentResult:
    """Compare least squares with a mixture density network on a multivalued inverse function.

    `t = x + 0.3 sin(2 pi x) + U(-0.1, 0.1)` is unimodal for each `x`. With `x` and `t` swapped, the target has up to
    three modes. Lines are predictive means, and shading is the 90% prediction interval or, for the mixture density
    network, the density.
    """
    forward = runner.create_trial("least-squares", {"data.train": "forward.csv"})
    least_squares = runner.create_trial("least-squares")
    mixture = runner.create_trial("mixture")
    forward_rmse = forward.compute_metric("rmse")
    noise_std = NOISE_HALF_WIDTH / np.sqrt(3)
    x = np.linspace(0.3, 0.7, 201)
    invalid_mean_fraction = _compute_zero_density_fraction(
        x, fits.predict_from_columns(least_squares.model, x).compute_mean()
    )
    invalid_mode_fraction = _compute_zero_density_fraction(
        x, fits.predict_from_columns(mixture.model, x).compute_mode()
    )
    center_distribution = fits.predict_from_columns(mixture.model, np.full(len(BRANCH_BOUNDARIES), 0.5))
    boundary_cdf = center_distribution.compute_cdf(mixture.model.targets.encode(BRANCH_BOUNDARIES[:, None]))
    branch_probabilities = np.diff(boundary_cdf[:, 0], prepend=0, append=1)
    lower, middle, upper = branch_probabilities
    claims = [
        Claim(
            f"Least squares fits the forward problem: the RMSE is {forward_rmse:.3f}, and the standard deviation of "
            f"the noise is {noise_std:.3f}.",
            forward_rmse < 1.15 * noise_std,
        ),
        Claim(
            f"On the inverse problem, for inputs between 0.3 and 0.7, {invalid_mean_fraction:.0%} of the least-squares "
            f"predictions have a true density of zero, against {invalid_mode_fraction:.0%} of the mixture's modes.",
            invalid_mean_fraction > 0.15 and invalid_mode_fraction < 0.05,
        ),
        Claim(
            f"The mixture covers every branch: at an input of 0.5, their probabilities are {lower:.0%}, {middle:.0%} "
            f"and {upper:.0%}.",
            branch_probabilities.min() > 0.15,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        trials = {"Least squares": forward, "Least squares, inverse": least_squares, "Mixture of 3 Gaussians": mixture}
        for axes, (title, trial) in zip(grid, trials.items(), strict=True):
            fits.plot_regression_curve(axes, trial.model, {"validation": trial.splits.validation})
            replace_legend_with_title(axes, title)

    return ExperimentResult(claims, plot_figure)


def _compute_zero_density_fraction(inputs: Array, predictions: Array) -> float:
    """Return the fraction of (rows, 1) `predictions` that no noise value can map to their (rows,) `inputs`."""
    forward_values = predictions[:, 0] + 0.3 * np.sin(2 * np.pi * predictions[:, 0])
    return float(np.mean(abs(forward_values - inputs) > NOISE_HALF_WIDTH))
