"""Imputation and scaling of numeric features, with statistics of the training rows only. Arithmetic is in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import Scalars, Strided, sqrt
from nntrain.engine.tape import prepare_call
from nntrain.layers.ridge import ASINH_SCALE, compress_features, expand_features
from nntrain.stored_format import ScalerState

SMOOTH_CLIP = 3.0
MAX_SCALED_VALUE = 1e15  # its square is finite in float32
MIN_BLOCK_SCALING_VALUES = 100_000  # fewer values are scaled in less time than loading another kernel takes

# The rows of the `parameters` of `scale_features`.
LOWER_BOUND, UPPER_BOUND, FILL_VALUE, SHIFT, INVERSE_SCALE, HAS_INDICATOR = range(6)

KERNEL_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def get_chunk_row_count(feature_count: int) -> int:
    """Return the number of rows of `feature_count` features whose temporary arrays fit in the CPU cache."""
    return max(32_768 // max(feature_count, 1), 64 if feature_count < 16_384 else 1)


def scale_features(features: Strided, parameters: Scalars, clip: int, out: Scalars) -> int:
    """Impute and scale the (rows, features) `features` into `out` with `parameters`, by the equation of `Scaler`.

    Return the number of anomalies: values outside the bounds, and missing values of a feature without an indicator.
    """
    anomaly_count = 0
    for row in range(len(features)):
        for i in range(features.shape[1]):
            value = features[row, i]
            scaled = (value - parameters[SHIFT, i]) * parameters[INVERSE_SCALE, i]
            if not parameters[LOWER_BOUND, i] <= value <= parameters[UPPER_BOUND, i]:
                is_missing = value != value  # NaN
                anomaly_count += not (is_missing and parameters[HAS_INDICATOR, i] > 0)
                if is_missing:
                    scaled = (parameters[FILL_VALUE, i] - parameters[SHIFT, i]) * parameters[INVERSE_SCALE, i]
                scaled = max(-MAX_SCALED_VALUE, min(scaled, MAX_SCALED_VALUE))
            out[row, i] = scaled / sqrt(1 + scaled * scaled * SMOOTH_CLIP**-2) if clip else scaled
    return anomaly_count


@dataclass(frozen=True, eq=False)
class Scaler:
    """z = ((fill_value if x is missing else x) - shift) / scale, followed by at most one compression.

    That is z / sqrt(1 + (z / 3)^2) if `clip` is set. It is the invertible 2 asinh(z / 2) if `outlier_limit` is set,
    which is the largest |z| that is not an outlier.

    Each array has one entry per numeric feature, or per channel for images. `low` and `high` are the training range.
    A feature with `has_indicator` set had missing values in training, and has an extra 0/1 missing-value indicator.
    """

    shift: Array
    scale: Array
    fill_value: Array
    low: Array
    high: Array
    has_indicator: Array
    clip: bool = False
    outlier_limit: Array | None = None

    @property
    def method(self) -> str:
        """The `data.scaling` setting whose compression this scaler applies."""
        if self.outlier_limit is not None:
            return "asinh"
        return "robust" if self.clip else "standard"

    @cached_property
    def expected_range(self) -> tuple[Array, Array]:
        """The range [`low`, `high`], extended on each side by its width. A value outside it causes a drift warning."""
        with np.errstate(over="ignore"):
            width = self.high - self.low
            return self.low - width, self.high + width

    @cached_property
    def indicator_indices(self) -> Array:
        return np.flatnonzero(self.has_indicator)

    def transform(self, features: Array, out: Array) -> bool:
        """Write the scaled (rows, features) `features` to `out`, followed by the missing-value indicators.

        Return whether every value is within `expected_range`, or is missing and has an indicator.
        """
        if features.dtype not in KERNEL_DTYPES:
            features = features.astype(float)
        return self.prepare_transform(features, out)()

    def prepare_transform(self, features: Array, out: Array) -> Callable[[], bool]:
        """Return a function that applies `transform` to the current contents of the float array `features`."""
        feature_count = len(self.shift)
        indicator_indices = self.indicator_indices
        indicator_count = len(indicator_indices)
        if features.shape[1] != feature_count or out.shape != (len(features), feature_count + indicator_count):
            raise ValueError(
                f"expected {feature_count} columns in `features` and {feature_count + indicator_count} in `out`, "
                f"with equal row counts, but got the shapes {features.shape} and {out.shape}"
            )
        can_scale_blocks = features.size >= MIN_BLOCK_SCALING_VALUES and not (self.clip or indicator_count)
        scale_values = prepare_call(scale_features, features, self._kernel_parameters, self.clip, out)

        def transform() -> bool:
            if indicator_count:
                out[:, feature_count:] = np.isnan(features[:, indicator_indices])
            is_expected = (can_scale_blocks and self._try_scale_blocks(features, out)) or not scale_values()
            if self.outlier_limit is not None:
                out[:, :feature_count] = compress_features(out[:, :feature_count])
            return is_expected

        return transform

    def _try_scale_blocks(self, features: Array, out: Array) -> bool:
        """Scale `features` into `out` with a faster kernel, and return False if that kernel does not apply to them."""
        from nntrain.preprocessing.block_scaling import try_scale_blocks

        return try_scale_blocks(features, self.affine_parameters, out)

    @property
    def is_affine(self) -> bool:
        """Whether `transform` only applies `affine_parameters` to the values within `expected_range`."""
        return self.method == "standard" and not len(self.indicator_indices)

    @cached_property
    def affine_parameters(self) -> Array:
        """The (4, features) lower bounds, upper bounds, shifts and inverse scales."""
        return self._kernel_parameters[[LOWER_BOUND, UPPER_BOUND, SHIFT, INVERSE_SCALE]]

    @cached_property
    def _kernel_parameters(self) -> Array:
        """The `parameters` of `scale_features`. They are finite, so that an infinite value is always out of bounds."""
        with np.errstate(over="ignore"):
            rows = [*self.expected_range, self.fill_value, self.shift, 1 / self.scale, self.has_indicator]
            return np.nan_to_num(np.array(rows, float))

    def compute_derivatives(self, scaled: Array) -> Array:
        """Return dz/dx at the (rows, features) values `scaled`, which converts a Jacobian to the original units."""
        if self.clip:
            return np.maximum(1 - np.square(scaled / SMOOTH_CLIP), 0) ** 1.5 / self.scale
        if self.outlier_limit is not None:
            return 1 / (np.cosh(scaled / ASINH_SCALE) * self.scale)
        return np.ones_like(scaled) / self.scale

    def inverse_transform(self, scaled: Array, feature_index: int | slice = slice(None)) -> Array:
        """Invert `transform` on `scaled`, the values of `feature_index`. A missing value becomes its `fill_value`."""
        scaled = scaled.astype(float)
        if self.clip:
            scaled /= np.sqrt(np.maximum(1 - np.square(scaled / SMOOTH_CLIP), 1e-12))
        if self.outlier_limit is not None:
            scaled = expand_features(scaled)
        return scaled * self.scale[feature_index] + self.shift[feature_index]

    def state_dict(self) -> ScalerState:
        return {
            "shift": self.shift,
            "scale": self.scale,
            "fill": self.fill_value,
            "low": self.low,
            "high": self.high,
            "flagged": self.has_indicator,
            "clip": self.clip,
            "outlier_limit": self.outlier_limit,
        }

    @classmethod
    def from_state_dict(cls, state: ScalerState) -> Self:
        return cls(
            shift=state["shift"],
            scale=state["scale"],
            fill_value=state["fill"],
            low=state["low"],
            high=state["high"],
            has_indicator=state["flagged"],
            clip=state["clip"],
            outlier_limit=state["outlier_limit"],
        )
