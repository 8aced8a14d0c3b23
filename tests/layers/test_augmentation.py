"""Tests of data augmentation and tangent propagation."""

from copy import replace

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from nntrain.dataset import InputSpec
from nntrain.inspection.gradient_check import check_gradients
from nntrain.network.augmentation import Transformations
from nntrain.network.loss import Loss, TangentPenalty
from nntrain.network.passes import Objective
from tests import oracles
from tests.networks import (
    IMAGE_INPUT,
    SIGNAL_INPUT,
    build_network,
    make_conv_spec,
    make_dataset,
    make_dense_spec,
    make_random_dataset,
    run_training_transform,
)

COORDINATE_IMAGE = InputSpec((21, 25, 3))
CENTER_Y, CENTER_X = 10, 12
Y, X, INTENSITY = range(3)  # the channels of a coordinate image
COORDINATES = slice(Y, X + 1)
SMOOTH_TRANSFORMATIONS = Transformations(shift=1.5, rotation=20, scale=0.2, shear=10, elastic=1)


def augment_coordinate_images(transformations, row_count=101, **options):
    """Return (original, augmented) images whose Y and X channels hold the source coordinates of each pixel."""
    images = np.random.default_rng(0).standard_normal((row_count, *COORDINATE_IMAGE.shape))
    images[..., COORDINATES] = np.moveaxis(np.indices(COORDINATE_IMAGE.shape[:2]), 0, -1)
    dataset = replace(make_random_dataset(COORDINATE_IMAGE, row_count=row_count), numeric=images.reshape(row_count, -1))

    def record_augmentation(tile, inputs):
        return transformations.record_augmentation(tile, inputs, dataset.numeric.shape[1])

    return images, run_training_transform(dataset, COORDINATE_IMAGE, record_augmentation, **options)


def measure_rotation(center, right_neighbor):
    step = right_neighbor - center
    return np.degrees(np.arctan2(step[:, Y], step[:, X]))


def measure_log_zoom(center, right_neighbor):
    return np.log(right_neighbor[:, X] - center[:, X])


def measure_vertical_shift(center, right_neighbor):
    return center[:, Y] - CENTER_Y


def test_warp_matches_bilinear_interpolation(threads):
    transformations = replace(SMOOTH_TRANSFORMATIONS, flip_horizontal=True)
    images, augmented = augment_coordinate_images(transformations, thread_count=threads)
    for image, warped in zip(images, augmented, strict=True):
        source_coordinates = np.moveaxis(warped[..., COORDINATES], -1, 0)
        expected = map_coordinates(image[..., INTENSITY], source_coordinates, order=1, mode="nearest")
        np.testing.assert_allclose(warped[..., INTENSITY], expected, atol=1e-10)


def test_warp_depends_on_rng_key_but_not_thread_count(threads):
    transformations = replace(SMOOTH_TRANSFORMATIONS, flip_horizontal=True)
    _, augmented = augment_coordinate_images(transformations, thread_count=threads)
    _, single_threaded = augment_coordinate_images(transformations)
    _, with_other_key = augment_coordinate_images(transformations, rng_key=1)
    np.testing.assert_array_equal(single_threaded, augmented)
    assert not np.allclose(with_other_key, augmented)


@pytest.mark.parametrize(
    ("transformations", "measure_parameter", "limit"),
    [
        (Transformations(rotation=30), measure_rotation, 30),
        (Transformations(scale=0.25), measure_log_zoom, np.log(1.25)),
        (Transformations(shift=2.5, scale=1e-9), measure_vertical_shift, 2.5),  # a nonzero scale disables rounding
    ],
)
def test_transformation_parameter_is_uniform_within_limit(transformations, measure_parameter, limit):
    _, augmented = augment_coordinate_images(transformations, row_count=400)
    samples = measure_parameter(augmented[:, CENTER_Y, CENTER_X], augmented[:, CENTER_Y, CENTER_X + 1]) / limit
    np.testing.assert_allclose(np.quantile(samples, [0, 0.25, 0.5, 0.75, 1]), [-1, -0.5, 0, 0.5, 1], atol=0.12)
    assert np.abs(samples).max() <= 1 + 1e-6


def test_shear_displaces_pixels_only_horizontally():
    images, augmented = augment_coordinate_images(Transformations(shear=20))
    np.testing.assert_allclose(augmented[..., Y], images[..., Y], atol=1e-12)
    displacements = augmented[:, CENTER_Y + 1, CENTER_X, X] - CENTER_X
    assert np.abs(displacements).max() == pytest.approx(np.tan(np.radians(20)), rel=0.05)


def test_shifts_are_integers_without_other_transformations():
    _, augmented = augment_coordinate_images(Transformations(shift=2))
    assert set(augmented[:, CENTER_Y, CENTER_X, Y] - CENTER_Y) == {-2, -1, 0, 1, 2}


def test_horizontal_flip_has_probability_one_half():
    images, augmented = augment_coordinate_images(Transformations(flip_horizontal=True))
    is_flipped = np.isclose(augmented, images[:, :, ::-1]).all((1, 2, 3))
    assert 0.35 < is_flipped.mean() < 0.65
    np.testing.assert_allclose(augmented[~is_flipped], images[~is_flipped], atol=1e-12)


def test_elastic_displacements_are_smooth_with_configured_std():
    images, augmented = augment_coordinate_images(Transformations(elastic=0.7), row_count=400)
    displacements = (augmented - images)[:, 5:-5, 5:-5, COORDINATES]  # excludes the border, where they are clamped
    assert displacements.std() == pytest.approx(0.7, rel=0.07)
    assert np.diff(displacements, axis=1).std() < 0.25 * displacements.std()


def test_noise_has_configured_std():
    images, augmented = augment_coordinate_images(Transformations(noise=0.3))
    assert (augmented - images).std() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize(
    ("input_spec", "layers"),
    [
        (
            IMAGE_INPUT,
            [
                make_conv_spec(stride=2, batch_norm=True, dropout=0.2),
                {"type": "max_pool"},
                make_dense_spec(activation="prelu"),
            ],
        ),
        (IMAGE_INPUT, [make_dense_spec(activation="tanh")]),
        (SIGNAL_INPUT, [make_conv_spec()]),
    ],
)
def test_tangent_propagation_gradients_match_finite_differences(input_spec, layers):
    augmentation = replace(SMOOTH_TRANSFORMATIONS, noise=0.1)
    loss = Loss(augmentation=augmentation, tangents=TangentPenalty(0.7, SMOOTH_TRANSFORMATIONS))
    checks = check_gradients(build_network(layers, input_spec), make_random_dataset(input_spec), loss)
    assert max(check.error for check in checks) < 1e-6, checks


def test_tangent_penalty_equals_squared_jacobian_vector_product(threads):
    """A ReLU network is piecewise linear, so a small finite difference of the oracle equals J @ tau exactly."""
    layers = [make_conv_spec(), {"type": "max_pool"}, make_dense_spec()]
    net = build_network(layers, IMAGE_INPUT)
    dataset = make_random_dataset(IMAGE_INPUT)
    penalty = TangentPenalty(0.7, Transformations(shift=1))
    x = oracles.compute_network_inputs(dataset, IMAGE_INPUT)
    perturbed = run_training_transform(dataset, IMAGE_INPUT, penalty.record_perturbed_inputs).transpose(0, 3, 1, 2)
    tau = 16 * (perturbed - x)  # the perturbation is tau / 16
    state = net.state_dict()
    step_size = 1e-7
    jvp = (
        oracles.compute_logits(layers, state, x + step_size * tau) - oracles.compute_logits(layers, state, x)
    ) / step_size
    penalized_loss, _ = Objective(net, dataset, Loss(tangents=penalty), threads)(net.get_parameter_vector())
    base_loss, _ = Objective(net, dataset, None, threads)(net.get_parameter_vector())
    assert penalized_loss - base_loss == pytest.approx(0.7 / 2 * (jvp**2).sum(1).mean(), rel=1e-5)


def test_crop_selects_a_window_inside_the_image():
    spec = InputSpec((21, 31, 2))
    coordinates = np.moveaxis(np.indices(spec.shape[:2]), 0, -1)
    dataset = make_dataset(np.broadcast_to(coordinates, (500, *spec.shape)), np.zeros(500))
    crops = run_training_transform(dataset, spec, Transformations(crop=0.4).record_warp)
    steps = crops[:, 1, 1] - crops[:, 0, 0]
    np.testing.assert_allclose(crops, crops[:, :1, :1] + steps[:, None, None] * coordinates, atol=1e-9)  # not clamped
    np.testing.assert_allclose([steps.min(0), steps.max(0)], [[0.6, 0.6], [1, 1]], atol=0.01)
    np.testing.assert_allclose(crops.mean((0, 1, 2)), [10, 15], atol=0.4)
    assert (crops[:, 0, 0].max(0) > [6, 9]).all()
