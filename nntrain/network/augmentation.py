"""Random label-preserving transformations of the inputs, for data augmentation and tangent propagation."""

import math
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vector,
    Vectors,
    exp,
    floor,
    gather,
    inline,
    maximum,
    minimum,
    sin_turns,
    splat,
    where,
)
from nntrain.engine.ops.matmul import record_matmul
from nntrain.engine.random import sample_normal, sample_uniform
from nntrain.layers.tile import Tile

# Indices into `limits`. Each is also the RNG counter offset of its transformation, so the order determines the samples.
LIMIT_COUNT = 11
SHIFT_Y, SHIFT_X, ROTATION, SCALE, SHEAR, FLIP_Y, FLIP_X, CROP_Y, CROP_X, RADIUS_Y, RADIUS_X = range(LIMIT_COUNT)

# RNG counter offsets of the transformations that draw one number per element.
ELASTIC_SALT = 1 << 8
NOISE_SALT = 1 << 20

# The entries of a 2x3 affine matrix, in row-major order.
AFFINE_SIZE = 6
Y_FROM_Y, Y_FROM_X, Y_OFFSET, X_FROM_Y, X_FROM_X, X_OFFSET = range(AFFINE_SIZE)

# The components of a displacement field.
AXIS_COUNT = 2
Y_AXIS, X_AXIS = range(AXIS_COUNT)


@inline
def sample_within_limit(like: Vectors, rng_key: Vector, limits: Scalars, salt: int, index: int) -> Vector:
    """Sample uniformly between -limits[index] and limits[index]."""
    return (2 * sample_uniform(like, rng_key, salt + index) - 1) * limits[index]


@inline
def sample_flip_sign(like: Vectors, rng_key: Vector, limits: Scalars, salt: int, index: int) -> Vector:
    """Return -1 with probability limits[index], and 1 otherwise."""
    return where(sample_uniform(like, rng_key, salt + index) < limits[index], -1, splat(like, 1))


def sample_affine_matrices(rng_keys: Vectors, salt: int, limits: Scalars, round_shifts: int, matrices: Vectors) -> None:
    """Sample an affine map per example, from output to source coordinates (y, x, 1) relative to the image center."""
    for n in range(len(rng_keys)):
        key = rng_keys[n]
        shift_y = sample_within_limit(matrices, key, limits, salt, SHIFT_Y)
        shift_x = sample_within_limit(matrices, key, limits, salt, SHIFT_X)
        if round_shifts:
            shift_y = floor(shift_y + 0.5)
            shift_x = floor(shift_x + 0.5)
        turns = sample_within_limit(matrices, key, limits, salt, ROTATION)
        shear = sample_within_limit(matrices, key, limits, salt, SHEAR)
        zoom = exp(sample_within_limit(matrices, key, limits, salt, SCALE))
        sin = zoom * sin_turns(turns)
        cos = zoom * sin_turns(turns + 0.25)
        sign_y = sample_flip_sign(matrices, key, limits, salt, FLIP_Y)
        sign_x = sample_flip_sign(matrices, key, limits, salt, FLIP_X)
        # A crop removes a fraction of each axis, and its center moves by at most that fraction of the radius.
        crop_y = sample_uniform(matrices, key, salt + CROP_Y) * limits[CROP_Y]
        crop_x = sample_uniform(matrices, key, salt + CROP_X) * limits[CROP_X]
        factor_y = sign_y * (1 - crop_y)
        factor_x = sign_x * (1 - crop_x)
        matrices[Y_FROM_Y, n] = factor_y * (cos - shear * sin)
        matrices[Y_FROM_X, n] = -factor_y * sin
        matrices[Y_OFFSET, n] = shift_y + crop_y * sample_within_limit(matrices, key, limits, salt, RADIUS_Y)
        matrices[X_FROM_Y, n] = factor_x * (sin + shear * cos)
        matrices[X_FROM_X, n] = factor_x * cos
        matrices[X_OFFSET, n] = shift_x + crop_x * sample_within_limit(matrices, key, limits, salt, RADIUS_X)


def warp_images(
    is_elastic: Constexpr, inputs: Vectors, width: int, matrices: Vectors, displacements: Vectors, outputs: Vectors
) -> None:
    """Resample (channels, pixels, examples) `inputs` by bilinear interpolation, replicating the border pixels."""
    height = inputs.shape[1] // width
    center_y = (height - 1) / 2
    center_x = (width - 1) / 2
    step_y = width if height > 1 else 0
    step_x = 1 if width > 1 else 0
    for n in range(inputs.shape[2]):
        for pixel in range(inputs.shape[1]):
            y = pixel // width - center_y
            x = pixel % width - center_x
            source_y = matrices[Y_FROM_Y, n] * y + matrices[Y_FROM_X, n] * x + matrices[Y_OFFSET, n] + center_y
            source_x = matrices[X_FROM_Y, n] * y + matrices[X_FROM_X, n] * x + matrices[X_OFFSET, n] + center_x
            if is_elastic:
                source_y = source_y + displacements[Y_AXIS, pixel, n]
                source_x = source_x + displacements[X_AXIS, pixel, n]
            source_y = minimum(maximum(source_y, 0), height - 1)
            source_x = minimum(maximum(source_x, 0), width - 1)
            top = minimum(floor(source_y), max(height - 2, 0))
            left = minimum(floor(source_x), max(width - 2, 0))
            corner = top * width + left
            for channel in range(len(inputs)):
                top_left = gather(inputs, (channel, 0, n), corner)
                top_right = gather(inputs, (channel, step_x, n), corner)
                bottom_left = gather(inputs, (channel, step_y, n), corner)
                bottom_right = gather(inputs, (channel, step_y + step_x, n), corner)
                upper = top_left + (top_right - top_left) * (source_x - left)
                lower = bottom_left + (bottom_right - bottom_left) * (source_x - left)
                outputs[channel, pixel, n] = upper + (lower - upper) * (source_y - top)


def add_gaussian_noise(inputs: Vectors, rng_keys: Vectors, salt: int, std: float, outputs: Vectors) -> None:
    for unit in range(len(inputs)):
        for n in range(len(rng_keys)):
            outputs[unit, n] = inputs[unit, n] + std * sample_normal(inputs, rng_keys[n], salt + unit)


class Transformations(NamedTuple):
    """The limits of random transformations. Each example's parameters are uniform between -limit and limit."""

    shift: float = 0  # in pixels
    rotation: float = 0  # in degrees
    scale: float = 0  # the zoom factor is between 1 / (1 + scale) and 1 + scale
    shear: float = 0  # in degrees
    elastic: float = 0  # the standard deviation of each pixel's displacement
    smoothness: float = 4  # the length scale of elastic displacements, in pixels
    crop: float = 0  # the fraction of the height, and of the width, that a crop removes
    flip_horizontal: bool = False
    flip_vertical: bool = False
    noise: float = 0  # the standard deviation of Gaussian noise on the standardized numeric inputs

    @property
    def requires_interpolation(self) -> bool:
        return any((self.rotation, self.scale, self.shear, self.elastic, self.crop))

    def record_augmentation(self, tile: Tile, inputs: Array, numeric_count: int) -> Array:
        """Record and return the augmentation of `inputs`. Noise is added to only the first `numeric_count` inputs.

        If no other transformation requires interpolation, shifts are rounded to integers so that they do not blur.
        """
        if self.requires_interpolation or self.shift or self.flip_horizontal or self.flip_vertical:
            inputs = self.record_warp(tile, inputs, round_shifts=not self.requires_interpolation and self.shift >= 1)
        if self.noise:
            numeric = inputs.reshape(-1, tile.width)[:numeric_count]
            tile.record(add_gaussian_noise, numeric, tile.rng_keys, NOISE_SALT, self.noise, numeric)
        return inputs

    def record_warp(
        self, tile: Tile, inputs: Array, magnitude: float = 1, salt: int = 0, round_shifts: bool = False
    ) -> Array:
        """Record the geometric transformations of the images `inputs`, and return the warped images.

        Calls with the same `salt` sample the same transformation parameters, which are multiplied by `magnitude`.
        """
        channel_count, height, width, _ = inputs.shape
        limits = self._compute_limits(height, width, magnitude, round_shifts)
        matrices = tile.allocate_buffer(AFFINE_SIZE)
        tile.record(sample_affine_matrices, tile.rng_keys, salt, limits, round_shifts, matrices)
        outputs = tile.allocate_buffer(channel_count, height, width)
        is_elastic = bool(self.elastic)
        # `warp_images` reads the displacements only if `is_elastic`.
        displacements = self._record_displacements(tile, height, width, magnitude, salt) if is_elastic else outputs
        shape_3d = (-1, height * width, tile.width)
        tile.record(
            warp_images,
            is_elastic,
            inputs.reshape(shape_3d),
            width,
            matrices,
            displacements.reshape(shape_3d),
            outputs.reshape(shape_3d),
        )
        return outputs

    def _compute_limits(self, height: int, width: int, magnitude: float, round_shifts: bool) -> Array:
        """Return the `limits` argument of `sample_affine_matrices`."""
        # With the extra half pixel, the largest rounded shift is as probable as every other.
        max_shift = self.shift + 0.5 if round_shifts else self.shift
        limits = np.zeros(LIMIT_COUNT)
        limits[SHIFT_Y] = max_shift if height > 1 else 0
        limits[SHIFT_X] = max_shift if width > 1 else 0
        limits[ROTATION] = self.rotation / 360
        limits[SCALE] = math.log1p(self.scale)
        limits[SHEAR] = math.tan(math.radians(self.shear))
        limits *= magnitude
        limits[[CROP_Y, CROP_X]] = self.crop
        limits[[RADIUS_Y, RADIUS_X]] = (height - 1) / 2, (width - 1) / 2
        limits[FLIP_Y] = 0.5 if self.flip_vertical else 0
        limits[FLIP_X] = 0.5 if self.flip_horizontal else 0
        return limits

    def _record_displacements(self, tile: Tile, height: int, width: int, magnitude: float, salt: int) -> Array:
        """Record a (2, height, width) elastic displacement field: Gaussian noise on a coarse grid, smoothed by axis."""
        smoothing_y = self._build_smoothing_matrix(height).astype(tile.dtype)
        smoothing_x = self._build_smoothing_matrix(width).astype(tile.dtype)
        grid_height = smoothing_y.shape[1]
        grid_width = smoothing_x.shape[1]
        grid = tile.allocate_buffer(AXIS_COUNT, grid_height, grid_width)
        flat_grid = grid.reshape(-1, tile.width)
        zeros = tile.allocate_buffer(len(flat_grid))
        tile.record(add_gaussian_noise, zeros, tile.rng_keys, salt + ELASTIC_SALT, self.elastic * magnitude, flat_grid)
        smoothed_rows = tile.allocate_buffer(AXIS_COUNT, grid_height, width)
        displacements = tile.allocate_buffer(AXIS_COUNT, height, width)
        for axis in range(AXIS_COUNT):
            for row in range(grid_height):
                record_matmul(tile.tape, smoothing_x, grid[axis, row], smoothed_rows[axis, row])
            component = displacements[axis].reshape(height, -1)
            record_matmul(tile.tape, smoothing_y, smoothed_rows[axis].reshape(grid_height, -1), component)
        return displacements

    def _build_smoothing_matrix(self, length: int) -> Array:
        """Return (length, grid points) Gaussian weights, with unit-norm rows so that smoothing preserves variance."""
        grid_points = np.arange(-1, (length - 1) / self.smoothness + 2) * self.smoothness
        weights = np.exp(-0.5 * ((np.arange(length)[:, None] - grid_points) / self.smoothness) ** 2)
        return weights / np.linalg.norm(weights, axis=1, keepdims=True)
