"""Experiments on the decision boundaries of classifiers with two input features."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult, replace_legend_with_title
from docs.gallery.runner import ConfigRunner, Trial
from nntrain.report.plots import fits


def run_two_classes(runner: ConfigRunner) -> ExperimentResult:
    """Compare two linear classifiers with a hidden layer on the `moons` dataset.

    The perceptron and logistic regression have linear decision boundaries. A hidden layer makes the boundary nonlinear.
    """
    perceptron, logistic, nonlinear = runner.create_grid_trials("two-classes")
    perceptron_error = perceptron.compute_error_rate("train")
    logistic_error = logistic.compute_error_rate("train")
    train_error = nonlinear.compute_error_rate("train")
    validation_error = nonlinear.compute_error_rate()
    claims = [
        Claim(
            f"The training error rate is {perceptron_error:.0%} for the perceptron, and {logistic_error:.0%} for "
            "logistic regression.",
            min(perceptron_error, logistic_error) > 0.08,
        ),
        Claim(
            f"One tanh layer has an error rate of {train_error:.0%} on the training set, and {validation_error:.0%} on "
            "the validation set.",
            max(train_error, validation_error) < 0.035,
        ),
    ]
    trials = {"Perceptron": perceptron, "Logistic regression": logistic, "One tanh layer": nonlinear}
    return ExperimentResult(claims, partial(_plot_decision_regions, trials))


def run_equal_weights(runner: ConfigRunner) -> ExperimentResult:
    """Compare random, constant and zero initialization of a hidden layer.

    Units with equal initial weights receive equal gradients, so the symmetry is never broken and eight units are
    equivalent to one. With zero initialization, the gradient of every weight is zero.
    """
    random_init, constant_init, zero_init = runner.create_grid_trials("equal-weights")
    random_error = random_init.compute_error_rate("train")
    constant_error = constant_init.compute_error_rate("train")
    max_weight_difference = np.ptp(constant_init.network.state_dict()["layers.0.weight"], axis=0).max()
    probabilities = zero_init.model.predict_distribution(zero_init.splits.train).compute_probabilities()
    output_range = np.ptp(probabilities[:, 1])
    claims = [
        Claim(f"With random initialization, the training error rate is {random_error:.0%}.", random_error < 0.03),
        Claim(
            f"With constant initialization, the trained units' weights differ by {max_weight_difference:.2g}. The "
            f"decision boundary stays linear, and the error rate is {constant_error:.0%}.",
            max_weight_difference < 1e-6 and constant_error > 0.08,
        ),
        Claim(
            "With zero initialization, the output is independent of the input: its range over the training set is "
            f"{output_range:.2g}.",
            output_range == 0,
        ),
    ]
    trials = {"Random weights": random_init, "Constant weights": constant_init, "Zeros": zero_init}
    return ExperimentResult(claims, partial(_plot_decision_regions, trials))


def compare_softmax_classifiers(runner: ConfigRunner) -> ExperimentResult:
    """Compare softmax classifiers with and without a hidden layer.

    A softmax classifier predicts the class with the largest logit. A lighter color means a lower confidence.
    """
    linear = runner.create_trial("three-classes", {"model.layers": []})
    nonlinear = runner.create_trial("three-classes")
    row_count = len(linear.splits.train)
    linear_error_count = round(row_count * linear.compute_error_rate("train"))
    nonlinear_error_count = round(row_count * nonlinear.compute_error_rate("train"))
    claim = Claim(
        f"Linear boundaries misclassify {linear_error_count} of the {row_count} points, and a hidden layer "
        f"misclassifies {nonlinear_error_count}.",
        nonlinear_error_count < min(linear_error_count, 5),
    )
    trials = {"No hidden layer": linear, "Six tanh units": nonlinear}
    return ExperimentResult([claim], partial(_plot_decision_regions, trials), grid_shape=(1, 2))


def run_no_activation(runner: ConfigRunner) -> ExperimentResult:
    """Compare a linear model with three hidden layers that have the identity or tanh as their activation.

    A composition of linear maps is a linear map, regardless of its parameter count.
    """
    linear, deep_linear, nonlinear = runner.create_grid_trials("no-activation")
    linear_loss = linear.compute_metric("log_loss", "train")
    deep_linear_loss = deep_linear.compute_metric("log_loss", "train")
    nonlinear_loss = nonlinear.compute_metric("log_loss", "train")
    claims = [
        Claim(
            f"The linear model, with {linear.network.parameter_count} parameters, reaches a training loss of "
            f"{linear_loss:.6f}. Three linear layers, with {deep_linear.network.parameter_count} parameters, reach "
            f"{deep_linear_loss:.6f}.",
            abs(linear_loss - deep_linear_loss) < 1e-6,
        ),
        Claim(f"With tanh, the same layers reach {nonlinear_loss:.6f}.", nonlinear_loss < linear_loss / 10),
    ]
    trials = {"No hidden layer": linear, "Three linear layers": deep_linear, "With tanh": nonlinear}
    return ExperimentResult(claims, partial(_plot_decision_regions, trials))


def _plot_decision_regions(trials_by_title: Mapping[str, Trial], grid: AxesGrid) -> None:
    for axes, (title, trial) in zip(grid, trials_by_title.items(), strict=True):
        fits.plot_decision_regions(axes, trial.model, {"train": trial.splits.train})
        replace_legend_with_title(axes, title)
