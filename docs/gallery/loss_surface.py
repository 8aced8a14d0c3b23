"""Experiments on the derivatives of the loss: the Hessian, and the gradient by finite differences."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult
from docs.gallery.runner import ConfigRunner, Trial
from nntrain.dataset import Array
from nntrain.inspection.gradient_check import check_gradients
from nntrain.inspection.hessian import Curvature
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from nntrain.report.plots.style import BLUE, ORANGE, set_log_scale
from nntrain.training.weight_decay import add_l2_penalty, expand_per_weight

TIMED_UNIT_COUNTS = (4, 8, 16, 32, 64)
TIMING_REPEAT_COUNT = 20


class GradientTiming(NamedTuple):
    weight_count: int
    backpropagation_seconds: float
    finite_difference_seconds: float

    @property
    def slowdown(self) -> float:
        """The time of finite differences relative to that of backpropagation."""
        return self.finite_difference_seconds / self.backpropagation_seconds


def run_quadratic_approximation(runner: ConfigRunner) -> ExperimentResult:
    """Compare the loss around a minimum with its second-order Taylor expansion.

    The figure shows the loss `L(w + d)` and its second-order Taylor expansion `L(w) + g.d + d^T H d / 2` at a minimum
    `w`, for steps `d` along three eigenvectors of the Hessian `H`.
    """
    trial = runner.create_trial("quadratic")
    network = trial.network
    dataset = trial.splits.train
    weights = network.get_parameter_vector()
    decays = expand_per_weight(network, trial.member_config.regularizer.build(network))
    eigenvalues, eigenvectors = np.linalg.eigh(Curvature(network, dataset, Loss(), decays).compute_hessian())
    objective = add_l2_penalty(Objective(network, dataset), decays)
    min_loss, gradient = objective(weights)
    eigenvalue_indices = {"Largest eigenvalue": -1, "Median eigenvalue": len(weights) // 2, "Smallest eigenvalue": 0}

    def compute_loss_increases(index: int, steps: Array) -> tuple[Array, Array]:
        """Return the exact and the approximate increase of the loss for `steps` along the eigenvector `index`."""
        direction = eigenvectors[:, index]
        exact = np.array([objective(weights + step * direction)[0] for step in steps]) - min_loss
        approximate = steps * (gradient @ direction) + eigenvalues[index] * steps**2 / 2
        return exact, approximate

    def compute_max_relative_error(step: float) -> float:
        increases = (compute_loss_increases(index, np.array([-step, step])) for index in eigenvalue_indices.values())
        return max(abs(exact / approximate - 1).max() for exact, approximate in increases)

    small_step_error = compute_max_relative_error(0.01)
    large_step_error = compute_max_relative_error(3)
    claims = [
        Claim(
            f"The Hessian is positive definite: its eigenvalues range from {eigenvalues[0]:.2g} to "
            f"{eigenvalues[-1]:.2g}.",
            eigenvalues[0] > 0,
        ),
        Claim(
            f"For a step of 0.01, the approximation predicts the increase in loss to within {small_step_error:.1%}.",
            small_step_error < 0.05,
        ),
        Claim(f"For a step of 3, its relative error is up to {large_step_error:.0%}.", large_step_error > 0.3),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        steps = np.linspace(-3, 3, 121)
        for axes, (title, index) in zip(grid, eigenvalue_indices.items(), strict=True):
            exact, approximate = compute_loss_increases(index, steps)
            axes.plot(steps, min_loss + exact, label="loss")
            axes.plot(steps, min_loss + approximate, "--", label="quadratic model")
            axes.set(title=title, xlabel="step", ylim=min_loss + np.array([-0.05, 1.1]) * exact.max())
        grid[-1].legend(loc="upper center")

    return ExperimentResult(claims, plot_figure)


def run_gradient_check(runner: ConfigRunner) -> ExperimentResult:
    """Measure the accuracy and the cost of central differences against backpropagation.

    Central differences have a truncation error at a large step, and a rounding error at a small one. They also need two
    forward passes per weight, while backpropagation needs one forward and one backward pass in total. Their cost is
    estimated as the measured time of one forward pass, multiplied by the number of passes.
    """
    trial = runner.create_trial("gradient-check")
    steps = 10.0 ** -np.arange(1, 13)
    errors = np.array([_compute_max_gradient_error(trial, step) for step in steps])
    best_step = steps[errors.argmin()]
    error_by_step = dict(zip(steps.round(12), errors, strict=True))
    error_reduction = error_by_step[0.01] / error_by_step[0.001]
    timings = [
        _measure_gradient_timing(
            runner.create_trial("gradient-check", {"model.layers.0.units": units, "model.layers.1.units": units})
        )
        for units in TIMED_UNIT_COUNTS
    ]
    smallest, *_, largest = timings
    claims = [
        Claim(
            f"From a step of 0.01 to 0.001, the relative error decreases {error_reduction:.0f}-fold, since the "
            "truncation error is quadratic in the step.",
            80 < error_reduction < 120,
        ),
        Claim(
            f"The error has its minimum, {errors.min():.1g}, at a step of {best_step:g}. At {steps[-1]:g}, rounding "
            f"increases it to {errors[-1]:.1g}.",
            1e-7 < best_step < 1e-3 and errors[-1] > 1e4 * errors.min(),
        ),
        Claim(
            f"For {smallest.weight_count} weights, finite differences take about {_format_ratio(smallest.slowdown)} "
            f"times as long as backpropagation, and for {largest.weight_count:,} about "
            f"{_format_ratio(largest.slowdown)} times.",
            largest.slowdown > 10 * smallest.slowdown > 10,
            depends_on_timing=True,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        error_axes, time_axes = grid
        error_axes.plot(steps, errors, "o-", markersize=3)
        error_axes.set(title="Rounding and truncation error", xlabel="step", ylabel="relative error")
        weight_counts, backpropagation_times, difference_times = zip(*timings, strict=True)
        time_axes.plot(weight_counts, difference_times, "o-", markersize=3, color=ORANGE, label="finite differences")
        time_axes.plot(weight_counts, backpropagation_times, "o-", markersize=3, color=BLUE, label="backpropagation")
        time_axes.set(title="Time per gradient", xlabel="weights", ylabel="seconds")
        time_axes.legend()
        for axes in grid:
            set_log_scale(axes.xaxis)
            set_log_scale(axes.yaxis)

    return ExperimentResult(claims, plot_figure, grid_shape=(1, 2), panel_size=(4.0, 2.7))


def _compute_max_gradient_error(trial: Trial, step: float) -> float:
    """Return the largest relative error of any parameter's gradient, for central differences of size `step`."""
    checks = check_gradients(trial.build_initial_network(), trial.splits.train, Loss(), step=step)
    return max(check.error for check in checks)


def _measure_gradient_timing(trial: Trial) -> GradientTiming:
    """Time backpropagation for `trial`, and estimate finite differences as two forward passes per weight."""
    network = trial.build_initial_network()
    dataset = trial.splits.train
    weights = network.get_parameter_vector()
    objective = Objective(network, dataset, threads=1)
    predictor = Predictor(network, threads=1)
    backpropagation_seconds = _measure_min_seconds(lambda: objective(weights))
    forward_seconds = _measure_min_seconds(lambda: predictor(dataset))
    return GradientTiming(len(weights), backpropagation_seconds, 2 * len(weights) * forward_seconds)


def _measure_min_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=1, repeat=TIMING_REPEAT_COUNT))


def _format_ratio(ratio: float) -> str:
    """Format `ratio` with one significant digit and thousands separators, such as 5,000."""
    rounded = float(f"{ratio:.1g}")
    return f"{rounded:,.0f}"
