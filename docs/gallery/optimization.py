"""Experiments on the convergence of optimizers, and on its dependence on feature scaling."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult
from docs.gallery.runner import ConfigRunner, Trial
from nntrain.config.optimizer import FullBatchSpec
from nntrain.dataset import Array, ArrayDataset
from nntrain.inspection.hessian import Curvature
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective
from nntrain.report.plots.style import COLORS, set_log_scale
from nntrain.training.events import EpochEnd

TARGET_LOSS = 0.03
FULL_BATCH_GD = "full-batch GD"


class ConvergenceCurve(NamedTuple):
    """The cumulative number of per-row gradient evaluations, and the training loss, after each epoch or iteration."""

    evaluation_counts: Array
    losses: Array

    @property
    def cost_to_target(self) -> float:
        """The smallest evaluation count at which the loss is at most `TARGET_LOSS`, or infinity."""
        return min(self.evaluation_counts[self.losses <= TARGET_LOSS], default=np.inf)


def run_feature_scales(runner: ConfigRunner) -> ExperimentResult:
    """Compare gradient descent on standardized and on raw features, over a range of learning rates.

    Gradient descent diverges at a learning rate above 2 / the Hessian's largest eigenvalue. A feature with a large
    variance makes that limit too small for the other feature's weight to converge.
    """
    trials = runner.create_grid_trials("scales")
    rate_count = len(trials) // 2
    stable_trials = {
        "standardized": [trial for trial in trials[:rate_count] if _is_stable(trial)],
        "raw": [trial for trial in trials[rate_count:] if _is_stable(trial)],
    }
    best_trials = {
        scaling: min(group, key=lambda trial: trial.compute_metric("rmse")) for scaling, group in stable_trials.items()
    }
    rate_limits = {scaling: _compute_learning_rate_limit(trial) for scaling, trial in best_trials.items()}
    max_rates = {scaling: max(map(_get_learning_rate, group)) for scaling, group in stable_trials.items()}
    standardized_rmse = best_trials["standardized"].compute_metric("rmse")
    raw_rmse = best_trials["raw"].compute_metric("rmse")
    step_count = best_trials["raw"].member_config.epochs
    claims = [
        Claim(
            f"The largest learning rate in the grid that converges is {max_rates['standardized']:g} on standardized "
            f"features and {max_rates['raw']:g} on raw features. The limits from the Hessian are "
            f"{rate_limits['standardized']:.2g} and {rate_limits['raw']:.2g}.",
            max_rates["standardized"] > 100 * max_rates["raw"]
            and all(1 < rate_limits[scaling] / max_rates[scaling] < 10 for scaling in stable_trials),
        ),
        Claim(
            f"After {step_count} steps at the best learning rate, the validation RMSE is {standardized_rmse:.2f} on "
            f"standardized features and {raw_rmse:.2f} on raw features.",
            standardized_rmse < raw_rmse / 2,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        rate_axes, history_axes = grid
        for (scaling, group), color in zip(stable_trials.items(), COLORS, strict=False):
            rates = [_get_learning_rate(trial) for trial in group]
            rmses = [trial.compute_metric("rmse") for trial in group]
            rate_axes.plot(rates, rmses, "o-", markersize=3, color=color)
            rate_axes.axvline(rate_limits[scaling], color=color, linewidth=1, linestyle=":")
            best_trial = best_trials[scaling]
            label = f"{scaling}, learning rate {_get_learning_rate(best_trial):g}"
            history_axes.plot(best_trial.get_history("validation_rmse"), color=color, label=label)
        set_log_scale(rate_axes.xaxis)
        title = f"After {step_count} steps (dotted: stability limits)"
        rate_axes.set(title=title, xlabel="learning rate", ylabel="RMSE", ylim=(0, None))
        history_axes.set(title="At the best learning rates", xlabel="step", ylim=rate_axes.get_ylim())
        history_axes.legend()

    return ExperimentResult(claims, plot_figure, grid_shape=(1, 2), panel_size=(4.0, 2.7))


def _get_learning_rate(trial: Trial) -> float:
    return trial.member_config.optimizer.learning_rate


def _is_stable(trial: Trial) -> bool:
    """Return whether the training loss of `trial` is lower in the last epoch than in the first."""
    if trial.has_diverged:
        return False
    losses = trial.get_history("train_loss")
    return losses[-1] < losses[0]


def _compute_learning_rate_limit(trial: Trial) -> float:
    """Return 2 / the Hessian's largest eigenvalue at the weights of `trial`, or 0 if no eigenvalue is positive."""
    network = trial.network
    decays = np.zeros(len(network.storage_indices))
    spectrum = Curvature(network, trial.splits.train, Loss(), decays).compute_spectrum()
    return spectrum.max_learning_rate or 0.0


def run_optimizers(runner: ConfigRunner) -> ExperimentResult:
    """Compare the computational cost at which five optimizers reach `TARGET_LOSS`.

    Cost is the number of per-row gradient evaluations, including those in line searches. In the right panel every
    training row is duplicated, which adds no information. GD is gradient descent.
    """
    full_batch_names = (FULL_BATCH_GD, "momentum", "conjugate gradients", "L-BFGS")
    trials = dict(zip(full_batch_names, runner.create_grid_trials("optimizers"), strict=True))
    trials["SGD"] = runner.create_trial("stochastic")
    dataset = trials["SGD"].splits.train
    duplicated_dataset = replace(dataset, row_indices=np.tile(dataset.row_indices, 2))
    curves = {name: _record_convergence(trial, dataset) for name, trial in trials.items()}
    duplicated_curves = {name: _record_convergence(trials[name], duplicated_dataset) for name in (FULL_BATCH_GD, "SGD")}
    costs = {name: curve.cost_to_target for name, curve in curves.items()}
    batch_cost_ratio = duplicated_curves[FULL_BATCH_GD].cost_to_target / costs[FULL_BATCH_GD]
    sgd_cost_ratio = duplicated_curves["SGD"].cost_to_target / costs["SGD"]
    ranking = ", ".join(f"{name} {costs[name] / len(dataset):.0f}" for name in sorted(costs, key=costs.get))
    claims = [
        Claim(
            f"Passes over the training set to reach a loss of {TARGET_LOSS}: {ranking}.",
            max(costs, key=costs.get) == FULL_BATCH_GD,
        ),
        Claim(
            f"Duplicating every row multiplies the cost by {batch_cost_ratio:.1f} for {FULL_BATCH_GD}, and by "
            f"{sgd_cost_ratio:.1f} for SGD.",
            abs(batch_cost_ratio - 2) < 0.05 and 0.7 < sgd_cost_ratio < 1.4,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        original_axes, duplicated_axes = grid
        colors = dict(zip(curves, COLORS, strict=False))
        for name, curve in curves.items():
            original_axes.plot(*curve, color=colors[name], label=name, linewidth=1.2)
        for name, curve in duplicated_curves.items():
            duplicated_axes.plot(*curves[name], color=colors[name], label=name, linewidth=1.2)
            duplicated_axes.plot(*curve, ":", color=colors[name], label="duplicated rows")
        for axes in grid:
            axes.set(xlabel="per-row gradient evaluations", ylabel="training loss", ylim=(0.002, 2))
            set_log_scale(axes.xaxis)
            set_log_scale(axes.yaxis)
            axes.legend(loc="lower left")

    return ExperimentResult(claims, plot_figure, grid_shape=(1, 2), panel_size=(4.3, 3.0))


def _record_convergence(trial: Trial, dataset: ArrayDataset) -> ConvergenceCurve:
    """Train a new network on `dataset` with the optimizer of `trial`, and return its convergence curve."""
    if isinstance(trial.member_config.optimizer, FullBatchSpec):
        return _record_line_search_convergence(trial, dataset)
    network = trial.build_initial_network()
    objective = Objective(network, dataset, threads=1)
    evaluation_counts = []
    losses = []
    for event in trial.member_config.build_trainer(network, dataset, None).run_epochs():
        if isinstance(event, EpochEnd):
            loss, _ = objective(network.get_parameter_vector())
            evaluation_counts.append(event.row["epoch"] * len(dataset))
            losses.append(loss)
    return ConvergenceCurve(np.array(evaluation_counts), np.array(losses))


def _record_line_search_convergence(trial: Trial, dataset: ArrayDataset) -> ConvergenceCurve:
    """Step the optimizer of `trial` directly, because one iteration may make several passes over `dataset`."""
    config = trial.member_config
    network = trial.build_initial_network()
    objective = Objective(network, dataset, threads=1)
    optimizer = config.optimizer.build(network.dtype)
    optimizer.initialize_state(objective, network.get_parameter_vector())
    evaluation_counts = []
    losses = []
    while optimizer.evaluation_count < config.epochs:
        stop_reason = optimizer.step(objective)
        if stop_reason:
            break
        evaluation_counts.append(optimizer.evaluation_count * len(dataset))
        losses.append(optimizer.point.loss)
    return ConvergenceCurve(np.array(evaluation_counts), np.array(losses))
