"""The statistics of the training rows from which a `Scaler` is built, accumulated in one pass over chunks."""

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.preprocessing.outliers import find_inlier_range
from nntrain.preprocessing.scaler import MAX_SCALED_VALUE, Scaler, get_chunk_row_count

QUANTILE_SAMPLE_VALUES = 4_000_000  # over all features
MIN_QUANTILE_SAMPLE_ROWS = 1000
MAX_QUANTILE_SAMPLE_ROWS = 200_000
QUANTILE_METHODS = ("asinh", "robust")
_EXACT_SUM_LENGTH = 128  # float32 represents the sum of this many squared bytes exactly


class RunningStatistics:
    """Accumulates the count, mean, variance and range of each feature over chunks, with Chan's pairwise update.

    `method` is the `data.scaling` setting. `QUANTILE_METHODS` also keep a strided sample of the `row_count` rows.
    """

    def __init__(self, feature_count: int, row_count: int, method: str) -> None:
        self.feature_count = feature_count
        self.method = method
        self.seen_row_count = 0
        self.present_count = np.zeros(feature_count)
        self.mean = np.zeros(feature_count)
        self.squared_deviations = np.zeros(feature_count)
        self.low = np.full(feature_count, np.nan)
        self.high = np.full(feature_count, np.nan)
        sample_size = max(MIN_QUANTILE_SAMPLE_ROWS, QUANTILE_SAMPLE_VALUES // max(feature_count, 1))
        self.sample_stride = ceil_div(row_count, min(MAX_QUANTILE_SAMPLE_ROWS, sample_size))
        self.sample_chunks: list[Array] = []

    def add_rows(self, features: Array, row_mask: Array, per_channel: bool = False) -> None:
        """Add the rows of (rows, features) `features` that `row_mask` selects. NaN is a missing value.

        With `per_channel`, a row is a flattened channels-last image, and each pixel counts as one observation.
        """
        chunk_size = 4 * get_chunk_row_count(features.shape[1])
        for start in range(0, len(features), chunk_size):
            chunk = features[start : start + chunk_size]
            chunk_mask = row_mask[start : start + chunk_size]
            if not chunk_mask.any():
                continue
            if chunk.flags.c_contiguous:
                selected = chunk if chunk_mask.all() else chunk.compress(chunk_mask, axis=0)
                if per_channel:
                    selected = selected.reshape(-1, self.feature_count)
                if per_channel and selected.dtype == np.uint8:
                    selected = self._add_byte_pixels(selected)
                if len(selected):
                    self._add_chunk(np.ascontiguousarray(selected.T))
            elif per_channel:
                self._add_chunk(chunk[chunk_mask].reshape(-1, self.feature_count).T)
            else:
                self._add_chunk(chunk.T if chunk_mask.all() else chunk.T.compress(chunk_mask, axis=1))

    def _add_byte_pixels(self, pixels: Array) -> Array:
        """Merge the statistics of most of the (pixels, channels) uint8 `pixels`, and return the remaining pixels.

        Reductions along the first axis of a wide matrix are vectorized, and need no transposed copy.
        """
        count = len(pixels) - len(pixels) % _EXACT_SUM_LENGTH
        if count:
            matrix = pixels[:count].reshape(_EXACT_SUM_LENGTH, -1)
            values = matrix.astype(np.float32)
            partials = [matrix.min(0), matrix.max(0), values.sum(0), np.einsum("ij,ij->j", values, values)]
            by_channel = np.array(partials, float).reshape(len(partials), -1, self.feature_count)
            lows, highs, sums, square_sums = by_channel.transpose(0, 2, 1).copy()
            self.seen_row_count += count
            self.low = np.fmin(self.low, lows.min(1))
            self.high = np.fmax(self.high, highs.max(1))
            mean = sums.sum(1) / count
            self._merge_moments(count, mean, square_sums.sum(1) - count * mean**2)
        return pixels[count:]

    @np.errstate(over="ignore", invalid="ignore")
    def _add_chunk(self, chunk: Array) -> None:
        """Merge the statistics of the (features, rows) array `chunk`."""
        if self.method in QUANTILE_METHODS:
            first_sampled_row = -self.seen_row_count % self.sample_stride
            self.sample_chunks.append(chunk[:, first_sampled_row :: self.sample_stride].astype(float))
        self.seen_row_count += chunk.shape[1]
        self.low = np.fmin(self.low, np.fmin.reduce(chunk, axis=1))
        self.high = np.fmax(self.high, np.fmax.reduce(chunk, axis=1))

        values = chunk.astype(float, order="C")
        sums = values.sum(axis=1)
        counts = np.full(len(values), values.shape[1])
        missing_masks = {feature: np.isnan(values[feature]) for feature in np.flatnonzero(np.isnan(sums))}
        for feature, is_missing in missing_masks.items():
            values[feature, is_missing] = 0
            sums[feature] = values[feature].sum()
            counts[feature] -= np.count_nonzero(is_missing)
        chunk_mean = sums / np.maximum(counts, 1)
        values -= chunk_mean[:, None]
        for feature, is_missing in missing_masks.items():
            values[feature, is_missing] = 0
        self._merge_moments(counts, chunk_mean, np.einsum("ij,ij->i", values, values))

    def _merge_moments(self, counts: Array | int, chunk_mean: Array, squared_deviations: Array) -> None:
        delta = chunk_mean - self.mean
        chunk_fraction = counts / np.maximum(self.present_count + counts, 1)
        between_chunks = delta * (delta * self.present_count * chunk_fraction)
        self.squared_deviations += squared_deviations + between_chunks
        self.mean += delta * chunk_fraction
        self.present_count += counts

    @np.errstate(over="ignore", invalid="ignore")
    def build_scaler(self, cyclic_mask: Array | None = None) -> Scaler:
        """Return the fitted scaler. Features in `cyclic_mask` are in [-1, 1], and have no scaling and no indicator."""
        if cyclic_mask is None:
            cyclic_mask = np.zeros(self.feature_count, bool)
        low = np.where(self.present_count > 0, self.low, 0)
        high = np.where(self.present_count > 0, self.high, 0)
        center = self.mean
        scale = np.sqrt(self.squared_deviations / np.maximum(self.present_count, 1))
        half_range = high / 2 - low / 2
        inliers = None
        if self.method in QUANTILE_METHODS:
            sample = np.concatenate(self.sample_chunks, axis=1)
            lower_quartile, median, upper_quartile = _compute_quartiles(sample)
            center = np.where(np.isnan(median), center, median)
            scale = upper_quartile - lower_quartile
        if self.method == "asinh":
            inliers = find_inlier_range(np.abs(np.column_stack([sample, low, high]) - center[:, None]))
            half_range = np.fmin(high, center + inliers.radius) / 2 - np.fmax(low, center - inliers.radius) / 2
        # Fall back to the range if a statistic overflowed or is zero, and to the magnitude for a constant feature.
        center = np.where(np.isfinite(center) & (low < high), center, low / 2 + high / 2)
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, half_range)
        scale = np.where(low < high, scale, np.maximum(np.abs(center), 1))
        is_unscaled = cyclic_mask | (self.method == "none")
        outlier_limit = None
        if inliers is not None:
            outlier_limit = np.where(is_unscaled, MAX_SCALED_VALUE, np.fmin(inliers.limit / scale, MAX_SCALED_VALUE))
        return Scaler(
            shift=np.where(is_unscaled, 0.0, center),
            scale=np.where(is_unscaled, 1.0, scale),
            fill_value=center,
            low=np.where(cyclic_mask, -1.0, low),
            high=np.where(cyclic_mask, 1.0, high),
            has_indicator=(self.present_count < self.seen_row_count) & ~cyclic_mask,
            clip=self.method == "robust",
            outlier_limit=outlier_limit,
        )


def _compute_quartiles(sample: Array) -> Array:
    """Return the (3, features) quartiles of the (features, rows) `sample`, by linear interpolation and ignoring NaN."""
    sorted_values = np.sort(sample, axis=1)
    last_indices = np.maximum(np.count_nonzero(~np.isnan(sorted_values), axis=1) - 1, 0)
    ranks = np.array([[0.25], [0.5], [0.75]]) * last_indices
    feature_indices = np.arange(len(sorted_values))
    below = sorted_values[feature_indices, np.floor(ranks).astype(int)]
    above = sorted_values[feature_indices, np.ceil(ranks).astype(int)]
    return below + (above - below) * (ranks % 1)
