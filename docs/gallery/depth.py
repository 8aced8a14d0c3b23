"""Experiments on activation functions, and on the gradient norm in a deep network."""

from typing import Any, NamedTuple

import numpy as np

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult
from docs.gallery.runner import ConfigRunner, Trial
from nntrain.config.layer_base import ActivationName
from nntrain.config.model import ModelSpec
from nntrain.dataset import Array, ArrayDataset, InputSpec
from nntrain.heads.targets import NumericTargets
from nntrain.network.gradients import InputGradients
from nntrain.network.passes import Objective, Predictor
from nntrain.report.plots.style import set_log_scale

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu", "leaky_relu", "prelu", "elu", "swish")
INITIALIZERS = {
    "std 1": {"type": "normal", "std": 1.0},
    "he": "he",
    "lecun": "lecun",
    "glorot": "glorot",
    "std 0.01": {"type": "normal", "std": 0.01},
}
MAX_CONVERGED_ERROR_RATE = 0.25


class ActivationCurve(NamedTuple):
    values: Array
    derivatives: Array


def run_activations(runner: ConfigRunner) -> ExperimentResult:
    """Evaluate each activation function, and fit a nonlinear target with it.

    Backpropagation multiplies the gradient by the activation's derivative, so a saturated unit does not learn.
    """
    z = np.linspace(-5, 5, 501)
    curves = {activation: _evaluate_activation(activation, z) for activation in ACTIVATIONS}
    sigmoid_derivative = curves["sigmoid"].derivatives[-1]
    tanh_derivative = curves["tanh"].derivatives[-1]
    is_near_zero = (abs(z) < 0.21) & (abs(z) > 0.01)
    tanh_deviation = abs(curves["tanh"].values[is_near_zero] / z[is_near_zero] - 1).max()
    trials = runner.create_grid_trials("activations")
    identity_rmse, *nonlinear_rmses = (trial.compute_metric("rmse") for trial in trials)
    claims = [
        Claim(
            f"Sigmoid and tanh saturate: at z = 5 their derivatives are {sigmoid_derivative:.2g} and "
            f"{tanh_derivative:.2g}.",
            sigmoid_derivative + tanh_derivative < 0.01,
        ),
        Claim(
            f"tanh is nearly linear around 0: between -0.2 and 0.2 it is within {tanh_deviation:.1%} of z.",
            tanh_deviation < 0.02,
        ),
        Claim(
            f"On a nonlinear target, a layer of identity units has a validation RMSE of {identity_rmse:.3f}. The other "
            f"activations reach {min(nonlinear_rmses):.3f} to {max(nonlinear_rmses):.3f}.",
            max(nonlinear_rmses) < identity_rmse / 2,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        for axes, (activation, curve) in zip(grid.flat, curves.items(), strict=True):
            axes.plot(z, curve.values, label="value")
            axes.plot(z, curve.derivatives, label="derivative", linewidth=1.2)
            axes.set(title=activation, xlim=(-5, 5), ylim=(-1.4, 2.2), xticks=[-4, -2, 0, 2, 4], yticks=[-1, 0, 1, 2])
            axes.label_outer()
        grid[0, 0].legend(loc="lower right")

    return ExperimentResult(claims, plot_figure, grid_shape=(2, 4), panel_size=(2.17, 1.7))


def _evaluate_activation(activation: ActivationName, z: Array) -> ActivationCurve:
    """Return `activation` and its derivative at `z`, computed by a network of one unit whose weights are all 1."""
    initializer = {"type": "constant", "value": 1.0}
    layer = {"type": "dense", "units": 1, "activation": activation, "init": initializer}
    spec = ModelSpec.model_validate({"layers": [layer], "output": {"type": "linear", "init": initializer}})
    targets = NumericTargets(("y",), shift=np.zeros(1), scale=np.ones(1))
    network = spec.resolve_architecture(targets).build_network(InputSpec((1,)), targets, np.float64)
    network.initialize_parameters(seed=0)
    row_count = len(z)
    dataset = ArrayDataset(z[:, None].copy(), np.empty((row_count, 0), np.int32), None, None, np.arange(row_count))
    values = Predictor(network)(dataset)
    derivatives = InputGradients(network)(dataset, np.ones((row_count, 1)))
    return ActivationCurve(values.ravel(), derivatives.ravel())


def run_deep_network(runner: ConfigRunner) -> ExperimentResult:
    """Measure the gradient norm in each layer of a deep network, and whether that network trains.

    The figure shows the norm of one example's gradient with respect to the pre-activations of each of twelve layers, at
    initialization, for each activation and initializer. Backpropagation runs from right to left. `lecun` and `glorot`
    are identical for a layer whose fan-in equals its fan-out.
    """
    he_init, sigmoid, small_init, large_init = runner.create_grid_trials("deep")
    he_norms = _compute_gradient_norms(he_init)
    sigmoid_norms = _compute_gradient_norms(sigmoid)
    small_init_norms = _compute_gradient_norms(small_init)
    large_init_norms = _compute_gradient_norms(large_init)
    layers = he_init.member_config.architecture.layers
    claims = [
        Claim(
            f"ReLU with `he` keeps every norm between {he_norms.min():.2g} and {he_norms.max():.2g}. "
            f"{_describe_training(he_init)}",
            he_norms.max() < 30 * he_norms.min() and _has_converged(he_init),
        ),
        Claim(
            f"With sigmoids the gradient vanishes: from {sigmoid_norms[-1]:.2g} at the last layer to "
            f"{sigmoid_norms[0]:.1g} at the first. {_describe_training(sigmoid)}",
            sigmoid_norms[0] < 1e-4 * sigmoid_norms[-1] and not _has_converged(sigmoid),
        ),
        Claim(
            f"With ReLU and small initial weights it also vanishes, to {small_init_norms[0]:.1g}. "
            f"{_describe_training(small_init)}",
            small_init_norms[0] < 1e-10 and not _has_converged(small_init),
        ),
        Claim(
            f"With large initial weights it explodes, to {large_init_norms.max():.1g}. "
            f"{_describe_training(large_init)}",
            large_init_norms.max() > 1e4 and not _has_converged(large_init),
        ),
    ]

    def create_variant(activation: str, initializer: Any) -> Trial:
        layer = {"type": "dense", "units": layers[0].units, "activation": activation, "init": initializer}
        return runner.create_trial("deep", {"model.layers": [layer] * len(layers)})

    def plot_figure(grid: AxesGrid) -> None:
        for axes, activation in zip(grid.flat, ACTIVATIONS, strict=True):
            for label, initializer in INITIALIZERS.items():
                norms = _compute_gradient_norms(create_variant(activation, initializer))
                axes.plot(np.arange(1, len(layers) + 1), norms, label=label, linewidth=1.3)
            set_log_scale(axes.yaxis)
            axes.set(title=activation, xlabel="layer", ylabel="gradient", ylim=(1e-22, 1e11), xticks=[1, 4, 8, 12])
            axes.set_yticks([1e-20, 1e-10, 1, 1e10])
            axes.label_outer()
        grid[0, 0].figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)

    return ExperimentResult(claims, plot_figure, grid_shape=(2, 4), panel_size=(2.17, 2.0))


def _compute_gradient_norms(trial: Trial) -> Array:
    """Return each hidden layer's initial gradient norm, for the training row with the smallest margin.

    For one row, the gradient with respect to a layer's pre-activations equals the gradient of its biases.
    """
    network = trial.build_initial_network()
    dataset = trial.splits.train
    signed_labels = 2 * dataset.targets[dataset.row_indices] - 1
    margins = Predictor(network)(dataset) * signed_labels
    worst_row = dataset.take(np.array([margins.argmin()]))
    _, gradient = Objective(network, worst_row)(network.get_parameter_vector())
    bias_slices = [
        parameter_slice
        for name, parameter_slice in network.get_parameter_slices().items()
        if name.startswith("layers") and name.endswith("bias")
    ]
    return np.array([np.linalg.norm(gradient[bias_slice]) for bias_slice in bias_slices])


def _has_converged(trial: Trial) -> bool:
    return not trial.has_diverged and trial.compute_error_rate() <= MAX_CONVERGED_ERROR_RATE


def _describe_training(trial: Trial) -> str:
    if trial.has_diverged:
        return "Training diverges."
    return f"The validation error rate on `spirals` is {trial.compute_error_rate():.0%}."
