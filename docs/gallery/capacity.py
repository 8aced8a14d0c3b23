"""Experiments on model capacity: underfitting, overfitting, local minima and regularization."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult, replace_legend_with_title
from docs.gallery.runner import ConfigRunner, Trial
from nntrain.dataset import Array
from nntrain.network.passes import Objective
from nntrain.report.plots import curves, fits
from nntrain.report.plots.style import BLUE, LIGHT_GRAY, ORANGE, TEXT_COLOR, plot_points
from nntrain.training.weight_decay import add_l2_penalty, expand_per_weight

MAX_STATIONARY_GRADIENT_NORM = 1e-5
MIN_LOG_LOSS_DIFFERENCE = 0.01  # minima whose losses are within 1% count as one


class RestartResult(NamedTuple):
    unit_count: int
    loss: float  # the training objective, including weight decay
    gradient_norm: float
    validation_rmse: float


class LossCurves(NamedTuple):
    train: Array
    validation: Array


def run_sine_regression(runner: ConfigRunner) -> ExperimentResult:
    """Fit a noisy sine with 1, 3 and 10 hidden units, and with weight decay.

    The training set is sixteen samples of a sine. The noise has a standard deviation of 0.25, which is therefore the
    lowest achievable validation RMSE.
    """
    small, medium, large, _, _, regularized = runner.create_grid_trials("sine")
    trials = {"1 unit": small, "3 units": medium, "10 units": large, "10 units, weight decay": regularized}
    train_rmse = {trial: trial.compute_metric("rmse", "train") for trial in trials.values()}
    validation_rmse = {trial: trial.compute_metric("rmse") for trial in trials.values()}

    def format_rmse(trial: Trial) -> str:
        return f"training RMSE {train_rmse[trial]:.2f}, validation RMSE {validation_rmse[trial]:.2f}"

    claims = [
        Claim(
            f"One unit underfits: {format_rmse(small)}.",
            train_rmse[small] > train_rmse[medium] and validation_rmse[small] > validation_rmse[regularized],
        ),
        Claim(
            f"Three units generalize better: {format_rmse(medium)}.", validation_rmse[medium] < validation_rmse[small]
        ),
        Claim(
            f"Ten units overfit: {format_rmse(large)}.",
            train_rmse[large] < train_rmse[medium] / 2 and validation_rmse[large] > validation_rmse[medium],
        ),
        Claim(
            f"Weight decay prevents the overfitting: {format_rmse(regularized)}.",
            validation_rmse[regularized] < validation_rmse[large],
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        x = np.linspace(0, 1, 200)
        for axes, (title, trial) in zip(grid, trials.items(), strict=True):
            axes.plot(x, np.sin(2 * np.pi * x), color=LIGHT_GRAY, linewidth=1)
            axes.plot(x, fits.predict_from_columns(trial.model, x).compute_mean(), color=BLUE)
            plot_points(axes, *_decode_training_rows(trial), ORANGE, zorder=3)
            axes.set(title=title, xlabel="x", ylim=(-1.7, 1.7), yticks=[-1, 0, 1])
            axes.label_outer()

    return ExperimentResult(claims, plot_figure, grid_shape=(1, 4), panel_size=(2.17, 2.3))


def run_restarts(runner: ConfigRunner) -> ExperimentResult:
    """Count the distinct local minima that random restarts reach.

    The same sine is fitted from ten random initializations for each hidden layer size. A run has converged to a minimum
    if its final gradient is zero to within a tolerance.
    """
    results = [_evaluate_restart(trial) for trial in runner.create_grid_trials("restarts")]
    results_by_size = [list(group) for _, group in groupby(results, lambda result: result.unit_count)]
    most_diverse = max(results_by_size, key=_count_distinct_minima)
    minimum_count = _count_distinct_minima(most_diverse)
    rmses = [result.validation_rmse for result in most_diverse]
    claims = [
        Claim(
            f"With {most_diverse[0].unit_count} units, the restarts converge to {minimum_count} minima with different "
            "losses.",
            minimum_count > 1,
        ),
        Claim(
            f"Their validation RMSE ranges from {min(rmses):.2f} to {max(rmses):.2f}.", max(rmses) > 1.02 * min(rmses)
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        loss_axes, rmse_axes = grid
        unit_counts = [result.unit_count for result in results]
        losses = np.array([result.loss for result in results])
        validation_rmses = np.array([result.validation_rmse for result in results])
        curves.plot_hyperparameter_scores(loss_axes, unit_counts, losses, "hidden units", "training loss")
        curves.plot_hyperparameter_scores(rmse_axes, unit_counts, validation_rmses, "hidden units", "validation RMSE")

    return ExperimentResult(claims, plot_figure, grid_shape=(1, 2), panel_size=(4.0, 2.7))


def _evaluate_restart(trial: Trial) -> RestartResult:
    network = trial.network
    config = trial.member_config
    decays = expand_per_weight(network, config.regularizer.build(network))
    objective = add_l2_penalty(Objective(network, trial.splits.train), decays)
    loss, gradient = objective(network.get_parameter_vector())
    unit_count = config.architecture.layers[0].units
    return RestartResult(unit_count, loss, np.linalg.norm(gradient), trial.compute_metric("rmse"))


def _count_distinct_minima(results: list[RestartResult]) -> int:
    """Return the number of distinct losses among the `results` that reached a stationary point."""
    losses = sorted(result.loss for result in results if result.gradient_norm < MAX_STATIONARY_GRADIENT_NORM)
    log_differences = np.diff(np.log(losses), prepend=-np.inf)
    return int((log_differences > MIN_LOG_LOSS_DIFFERENCE).sum())


def run_overfitting(runner: ConfigRunner) -> ExperimentResult:
    """Compare the learning curves of an overparameterized network with and without dropout and batch norm.

    Two layers of 64 units are trained on 200 rows, in which 18 of the 20 features are noise. The dashed line marks the
    epoch whose weights early stopping would restore.
    """
    baseline, dropout, batch_norm = (
        LossCurves(trial.get_history("train_loss"), trial.get_history("validation_loss"))
        for trial in runner.create_grid_trials("overfitting")
    )
    claims = [
        Claim(
            f"The training loss decreases to {baseline.train[-1]:.3f} while the validation loss increases to "
            f"{baseline.validation[-1]:.2f}. Early stopping selects epoch {baseline.validation.argmin() + 1}, with a "
            f"validation loss of {baseline.validation.min():.2f}.",
            baseline.train[-1] < 0.05 and baseline.validation.min() < 0.7 * baseline.validation[-1],
        ),
        Claim(
            f"Dropout reduces the generalization gap: the final losses are {dropout.train[-1]:.2f} and "
            f"{dropout.validation[-1]:.2f}.",
            dropout.train[-1] > baseline.train[-1] and dropout.validation[-1] < baseline.validation[-1],
        ),
        Claim(
            "The noise in batch norm's statistics regularizes slightly, but does not prevent overfitting: the final "
            f"losses are {batch_norm.train[-1]:.2f} and {batch_norm.validation[-1]:.2f}.",
            1.2 * batch_norm.validation.min() < batch_norm.validation[-1] < baseline.validation[-1],
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        losses_by_title = {"Baseline": baseline, "Dropout": dropout, "Batch norm": batch_norm}
        max_loss = max(losses.validation.max() for losses in losses_by_title.values())
        for axes, (title, losses) in zip(grid, losses_by_title.items(), strict=True):
            epochs = np.arange(1, len(losses.train) + 1)
            axes.plot(epochs, losses.train, label="train")
            axes.plot(epochs, losses.validation, label="validation")
            axes.axvline(losses.validation.argmin() + 1, color=TEXT_COLOR, linewidth=0.9, linestyle=(0, (2, 2)))
            axes.set(title=title, xlabel="epoch", ylabel="loss", ylim=(0, 1.05 * max_loss))
            axes.label_outer()
        grid[1].legend(loc="upper right")

    return ExperimentResult(claims, plot_figure)


def run_house_prices(runner: ConfigRunner) -> ExperimentResult:
    """Compare linear regression, one ReLU unit and a hidden layer on the `houses` dataset.

    The smallest network is one ReLU unit: a linear function of the size, clipped at zero. A hidden layer then combines
    the size with the bedroom count and the district. The prices are synthetic.
    """
    linear, relu_unit = runner.create_grid_trials("house-size")
    hidden_layer = runner.create_trial("houses")
    trials = {"Linear regression": linear, "One ReLU unit": relu_unit, "Hidden layer, all features": hidden_layer}
    predictions = [
        trial.model.predict_distribution(trial.splits.train).compute_mean()[:, 0] for trial in trials.values()
    ]
    linear_min, relu_min, hidden_min = (prices.min() for prices in predictions)
    linear_rmse, relu_rmse, hidden_rmse = (trial.compute_metric("rmse") for trial in trials.values())
    claims = [
        Claim(
            f"The minimum predicted price is {linear_min:.0f} for linear regression, {relu_min:.0f} with a ReLU "
            f"output, and {hidden_min:.0f} with a hidden layer.",
            linear_min < 0 <= min(relu_min, hidden_min),
        ),
        Claim(
            f"The validation RMSE decreases from {linear_rmse:.0f} to {relu_rmse:.0f} and to {hidden_rmse:.0f}.",
            linear_rmse > relu_rmse > hidden_rmse,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        for axes, (title, trial), predicted_prices in zip(grid, trials.items(), predictions, strict=True):
            sizes, true_prices = _decode_training_rows(trial)
            plot_points(axes, sizes, true_prices, LIGHT_GRAY, s=7, label="true")
            plot_points(axes, sizes, predicted_prices, BLUE, s=4, label="predicted")
            axes.axhline(0, color=TEXT_COLOR, linewidth=0.8)
            axes.set(xlabel="size", ylabel="price", ylim=(-120, 780))
            axes.label_outer()
            replace_legend_with_title(axes, title)
        grid[0].legend(markerscale=2)

    return ExperimentResult(claims, plot_figure)


def _decode_training_rows(trial: Trial) -> tuple[Array, Array]:
    """Return the first feature and the target of the training rows of `trial`, in their original units."""
    dataset = trial.splits.train
    return trial.model.encoder.decode_column(dataset, 0), fits.decode_targets(trial.model, dataset)[:, 0]
