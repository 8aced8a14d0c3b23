"""Experiments on convolution, and on other methods of making a classifier invariant to image transformations."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from docs.gallery.experiment import AxesGrid, Claim, ExperimentResult
from docs.gallery.runner import ConfigRunner, Trial
from nntrain.dataset import Array, ArrayDataset
from nntrain.report.plots.images import compute_feature_maps, get_first_filters, plot_image_grid
from nntrain.report.plots.style import BLUE, DIVERGING_COLORMAP, LIGHT_GRAY

PUBLISHED_LENET_PARAMETER_COUNT = 61_706
PUBLISHED_LENET_ERROR_RATE = 0.0095
MNIST_IMAGE_SHAPE = (28, 28)
COLOR_MODE_FILES = {
    "grayscale": "shapes-grey.npz",
    "binary": "shapes-black-white.npz",
    "RGB": "shapes-colour.npz",
}
CENTER_INDEX = 23  # of the 46x46 feature map of a 48x48 image
INVARIANCE_METHOD_CONFIGS = {
    "augmentation": "digits-augmented",
    "tangent propagation": "digits-tangents",
    "fixed edge features": "digits-edges",
    "convolution": "digits-convolution",
}


class EdgeExamples(NamedTuple):
    """An image of a square and one of a disc, with their (2, filters, height, width) feature maps."""

    images: Array
    responses: Array


def run_edge_detection(runner: ConfigRunner) -> ExperimentResult:
    """Apply two fixed edge filters to grayscale, binary and RGB images.

    One 3x3 filter computes left minus right, and the other top minus bottom. Orange is positive and blue is negative.
    """
    examples_by_mode = {
        color_mode: _compute_edge_examples(runner.create_trial("edges", {"data.train": file_name}))
        for color_mode, file_name in COLOR_MODE_FILES.items()
    }
    edge_profiles = []  # along the direction in which a filter takes differences
    orthogonal_profiles = []
    for examples in examples_by_mode.values():
        square_responses = examples.responses[0]
        vertical, horizontal = square_responses / abs(square_responses).max()
        edge_profiles += [vertical[CENTER_INDEX], horizontal[:, CENTER_INDEX]]
        orthogonal_profiles += [vertical[:, CENTER_INDEX], horizontal[CENTER_INDEX]]
    max_orthogonal_response = max(abs(profile).max() for profile in orthogonal_profiles)
    claims = [
        Claim(
            "Along a line through the center of a bright square, in a grayscale, binary or RGB image, each filter's "
            "response is negative at the first edge and positive at the second.",
            all(
                profile[:CENTER_INDEX].min() < -0.99 and profile[CENTER_INDEX:].max() > 0.99
                for profile in edge_profiles
            ),
        ),
        Claim(
            "At the other two edges and in uniform regions, the response is below "
            f"{max(max_orthogonal_response, 1e-6):.0e} of its peak.",
            max_orthogonal_response < 1e-5,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        subgrids = np.split(grid, len(examples_by_mode), axis=1)
        for subgrid, (color_mode, examples) in zip(subgrids, examples_by_mode.items(), strict=True):
            for axes_row, image, responses in zip(subgrid, examples.images, examples.responses, strict=True):
                image_axes, *response_axes = axes_row
                image_axes.imshow(image.squeeze(), cmap="gray", vmin=0, vmax=255)
                peak = abs(responses).max()
                for axes, response in zip(response_axes, responses, strict=True):
                    axes.imshow(response, cmap=DIVERGING_COLORMAP, vmin=-peak, vmax=peak)
            for axes, title in zip(subgrid[0], (color_mode, "vertical", "horizontal"), strict=True):
                axes.set_title(title)
        for axes in grid.flat:
            axes.set_axis_off()

    return ExperimentResult(claims, plot_figure, grid_shape=(2, 9), panel_size=(0.97, 1.1))


def _compute_edge_examples(trial: Trial) -> EdgeExamples:
    """Apply the first layer of `trial` to the first square and the first disc in its training set."""
    dataset = trial.splits.train
    encoder = trial.splits.encoder
    class_names = encoder.targets.classes[0]
    labels = dataset.targets[dataset.row_indices, 0].tolist()
    selected = dataset.take(np.array([labels.index(class_names.index(name)) for name in ("square", "disc")]))
    responses = compute_feature_maps(trial.build_initial_network(), 0, selected)
    return EdgeExamples(_get_images(selected, encoder.input_spec.shape), responses)


def run_ball_detection(runner: ConfigRunner) -> ExperimentResult:
    """Compare a dense and a convolutional network on an object at a position that is absent from the training set.

    A ball is centered in the training images, and in a corner of the test images. A dense network has separate weights
    for each of the n pixels, and learns only about the pixels that the ball has covered. A convolution shares its
    weights across positions, and global pooling discards the position of the response.
    """
    dense, convolutional = runner.create_grid_trials("ball")
    image_shape = dense.network.input_spec.shape[:2]
    dense_parameter_count = dense.network.parameter_count
    dense_train_error = dense.compute_error_rate("train")
    dense_test_error = dense.compute_error_rate()
    convolutional_train_error = convolutional.compute_error_rate("train")
    convolutional_test_error = convolutional.compute_error_rate()
    claims = [
        Claim(
            f"The dense n-3-2-1 network, with 3n + 14 = {dense_parameter_count} parameters, misclassifies "
            f"{dense_train_error:.0%} of the training images and {dense_test_error:.0%} of the test images. Chance "
            "level is 50%.",
            dense_parameter_count == 3 * math.prod(image_shape) + 14
            and dense_train_error < 0.02
            and dense_test_error > 0.4,
        ),
        Claim(
            f"Convolution with global pooling, with {convolutional.network.parameter_count} parameters, misclassifies "
            f"{convolutional_train_error:.0%} and {convolutional_test_error:.0%}.",
            max(convolutional_train_error, convolutional_test_error) < 0.02,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        *image_axes, weight_axes = grid
        datasets = {"Training": dense.splits.train, "Test": dense.splits.validation}
        for axes, (title, dataset) in zip(image_axes, datasets.items(), strict=True):
            images = _get_images(dataset.take(np.arange(3)), image_shape)
            axes.imshow(_concatenate_images(images), cmap="gray", vmin=0, vmax=255)
            axes.set_axis_off()
            axes.set_title(title)
        weight_changes = get_first_filters(dense.network) - get_first_filters(dense.build_initial_network())
        plot_image_grid(weight_axes, weight_changes, column_count=3, is_signed=True)
        weight_axes.set_title("Dense network: weight changes")

    return ExperimentResult(claims, plot_figure, panel_size=(2.9, 1.35))


def run_digit_invariance(runner: ConfigRunner) -> ExperimentResult:
    """Compare four methods of obtaining invariance with a dense baseline, on a small subset of MNIST.

    A small translation or rotation does not change the class of a digit. With only 300 training images, a network
    benefits from that prior knowledge, whether it is built into the data, the regularizer, the features or the
    architecture. The other 59,700 images of MNIST's training set are the test set.
    """
    baseline_error = runner.create_trial("digits-plain").compute_error_rate("test")
    method_errors = {
        method: runner.create_trial(config_name).compute_error_rate("test")
        for method, config_name in INVARIANCE_METHOD_CONFIGS.items()
    }
    claims = [
        Claim(
            f"With {method}, the test error rate decreases from {baseline_error:.1%} to {error:.1%}.",
            error < 0.9 * baseline_error,
        )
        for method, error in method_errors.items()
    ]

    def plot_figure(axes: Axes) -> None:
        errors = {"baseline": baseline_error, **method_errors}
        colors = [BLUE if method in method_errors else LIGHT_GRAY for method in errors]
        bars = axes.barh(list(errors), [100 * error for error in errors.values()], height=0.6, color=colors)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_xlabel("test error, %")
        axes.invert_yaxis()
        axes.grid(False, axis="y")

    return ExperimentResult(claims, plot_figure, grid_shape=(1, 1), panel_size=(6.0, 2.0))


def run_lenet5(runner: ConfigRunner) -> ExperimentResult:
    """Train LeNet-5 on MNIST, and compare its parameter count and its test error rate with the published values.

    The network has two convolutions of six and sixteen 5x5 filters, each followed by pooling, and dense layers of 120,
    84 and 10 units.
    """
    trial = runner.create_trial("../lenet5")
    network = trial.network
    test_set = trial.splits.test
    test_error = trial.compute_error_rate("test")
    claims = [
        Claim(
            f"It has {network.parameter_count:,} parameters.",
            network.parameter_count == PUBLISHED_LENET_PARAMETER_COUNT,
        ),
        Claim(
            f"Its test error rate is {test_error:.2%}. The published error rate is {PUBLISHED_LENET_ERROR_RATE:.2%}.",
            test_error <= PUBLISHED_LENET_ERROR_RATE,
        ),
    ]

    def plot_figure(grid: AxesGrid) -> None:
        history_axes, feature_axes, image_axes = grid
        error_percentages = 100 * (1 - trial.get_history("validation_accuracy"))
        history_axes.plot(np.arange(1, len(error_percentages) + 1), error_percentages)
        history_axes.set(title="Validation error, %", xlabel="epoch", ylim=(0, None))
        responses = compute_feature_maps(network, 0, test_set.take(np.arange(4)))
        _, filter_count, height, width = responses.shape
        plot_image_grid(feature_axes, responses.reshape(-1, height, width), column_count=filter_count)
        feature_axes.set_title("First-layer feature maps")
        predicted_classes = trial.model.predict_distribution(test_set).predict_classes()
        misclassified_indices = np.flatnonzero(predicted_classes != test_set.targets[test_set.row_indices, 0])
        plot_image_grid(
            image_axes, _get_images(test_set.take(misclassified_indices[:24]), MNIST_IMAGE_SHAPE), column_count=6
        )
        image_axes.set_title("Misclassified test images")

    return ExperimentResult(claims, plot_figure, panel_size=(2.9, 2.3))


def _get_images(dataset: ArrayDataset, image_shape: tuple[int, ...]) -> Array:
    """Return the pixels of `dataset`, with the shape (rows, *image_shape)."""
    return dataset.numeric[dataset.row_indices].reshape(-1, *image_shape)


def _concatenate_images(images: Array) -> Array:
    """Concatenate (count, height, width) `images` horizontally, with a white column of pixels after each."""
    return np.hstack(np.pad(images, ((0, 0), (0, 0), (0, 1)), constant_values=255))
