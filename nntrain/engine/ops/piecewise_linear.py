"""Piecewise-linear functions of numeric features, at a cost for each example that is independent of the bin count.

The weights are each function's increase over each bin. Their cumulative sums are its values at the knots, and an
example interpolates between two of those. A table of those values has the shape (knots, features * units).
"""

from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros, get_row_stride, round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vector, Vectors, allocate_registers, inline, splat, transpose
from nntrain.engine.ops.elementwise import copy_transposed, fill_zeros, load_transposed_block
from nntrain.engine.ops.search import search_sorted
from nntrain.engine.tape import Tape


@inline
def count_bins(knots: Scalars, feature: int) -> int:
    """Return the number of bins of `feature`, without the empty ones that repeat its last knot."""
    count = knots.shape[1] - 1
    while count > 1 and knots[feature, count - 1] >= knots[feature, count]:
        count -= 1
    return count


def locate_values(features: Scalars, centers: Scalars, knots: Scalars, bins: Scalars, fractions: Scalars) -> None:
    """Find the bin of each of `features`, and the fraction of the bin below it. The last column is for `centers`."""
    for i in range(len(features)):
        for n in range(features.shape[1]):
            fractions[i, n] = features[i, n]
        fractions[i, features.shape[1]] = centers[i]
        search_sorted(knots, i, 0, count_bins(knots, i), fractions, i, bins)
        for n in range(bins.shape[1]):
            low = knots[i, bins[i, n]]
            high = knots[i, bins[i, n] + 1]
            fractions[i, n] = (min(max(fractions[i, n], low), high) - low) / (high - low) if high > low else 0


def accumulate_rows(rows: Vectors) -> None:
    """Replace `rows` with their cumulative sums."""
    for row in range(1, len(rows)):
        for i in range(rows.shape[1]):
            rows[row, i] += rows[row - 1, i]


@inline
def interpolate(table: Vectors, column: int, bin_index: int, fraction: float) -> Vector:
    return table[bin_index, column] + fraction * (table[bin_index + 1, column] - table[bin_index, column])


@inline
def backpropagate_interpolation(d_table: Vectors, column: int, bin_index: int, fraction: float, d_out: Vector) -> None:
    d_table[bin_index, column] += d_out - fraction * d_out
    d_table[bin_index + 1, column] += fraction * d_out


def evaluate_functions(table: Vectors, bins: Scalars, fractions: Scalars, out: Vectors) -> None:
    """Set the (units, examples) `out` to the functions of one feature, minus their values at its center."""
    center = len(bins) - 1
    for column in range(table.shape[1]):
        at_center = interpolate(table, column, bins[center], fractions[center])
        for i in range(out.shape[1]):
            block = allocate_registers(out, LANES, 1)
            for lane in range(LANES):
                n = i * LANES + lane
                block[lane, 0] = interpolate(table, column, bins[n], fractions[n]) - at_center
            transpose(block)
            for lane in range(LANES):
                if column * LANES + lane < len(out):
                    out[column * LANES + lane, i] = block[lane, 0]


def backpropagate_to_table(d_out: Vectors, bins: Scalars, fractions: Scalars, d_table: Vectors) -> None:
    """Add to `d_table` the gradient of `evaluate_functions`."""
    center = len(bins) - 1
    for column in range(d_table.shape[1]):
        d_center = splat(d_out, 0)
        for i in range(d_out.shape[1]):
            block = allocate_registers(d_out, LANES, 1)
            load_transposed_block(d_out, column * LANES, i, block)
            for lane in range(LANES):
                n = i * LANES + lane
                backpropagate_interpolation(d_table, column, bins[n], fractions[n], block[lane, 0])
                d_center -= block[lane, 0]
        backpropagate_interpolation(d_table, column, bins[center], fractions[center], d_center)


def store_gradient(gradient: Vectors, out: Vectors, accumulate: Scalars) -> None:
    for row in range(len(out)):
        for i in range(out.shape[1]):
            out[row, i] = out[row, i] + gradient[row, i] if accumulate[0] else gradient[row, i]


def backpropagate_to_features(
    d_out: Scalars, weight: Scalars, features: Scalars, knots: Scalars, bins: Scalars, d_features: Scalars
) -> None:
    """Add the gradient of `features` to `d_features`.

    Many values lie exactly on a knot. There the derivative is the mean of the left and right derivatives.
    """
    unit_count = len(d_out) // len(features)
    for i in range(len(features)):
        for n in range(features.shape[1]):
            x = features[i, n]
            for k in range(max(bins[i, n] - 1, 0), bins[i, n] + 1):
                low = knots[i, k]
                high = knots[i, k + 1]
                side_count = int(low <= x < high) + int(low < x <= high)
                if side_count:
                    d_fraction = 0.0
                    for unit in range(i * unit_count, (i + 1) * unit_count):
                        d_fraction += weight[unit, k] * d_out[unit, n]
                    d_features[i, n] += side_count / 2 * d_fraction / (high - low)


class PiecewiseLinearOp:
    """Records the functions of (features, examples) `features` with (features, bins + 1) `knots`, and their gradients.

    `weight` and `d_weight` are (features * units, bins) arrays with padded rows. Each function is 0 at its center.
    """

    def __init__(self, features: Array, knots: Array, weight: Array) -> None:
        self.features = features
        self.knots = knots
        self.weight = weight
        self.unit_count = len(weight) // len(features)
        shape = (len(features), features.shape[1] + 1)
        self.bins = allocate_aligned_zeros(shape, int)
        self.fractions = allocate_aligned_zeros(shape, features.dtype)

    def record_forward(self, tape: Tape, centers: Array, outputs: Array) -> None:
        table = self._allocate_table()
        tape.record(copy_transposed, self.weight, table[1:])
        tape.record(accumulate_rows, table)
        tape.record(locate_values, self.features, centers, self.knots, self.bins, self.fractions)
        for i, (units, columns) in enumerate(self._get_feature_slices()):
            tape.record(evaluate_functions, table[:, columns], self.bins[i], self.fractions[i], outputs[units])

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        """Record the gradient of each bin's weight, which is the sum of the gradients of the knots above the bin."""
        d_table = self._allocate_table()
        gradient = allocate_aligned_zeros(d_weight.shape, d_weight.dtype)
        tape.record(fill_zeros, d_table.ravel())
        for i, (units, columns) in enumerate(self._get_feature_slices()):
            tape.record(backpropagate_to_table, d_outputs[units], self.bins[i], self.fractions[i], d_table[:, columns])
        tape.record(accumulate_rows, d_table[::-1])
        tape.record(copy_transposed, d_table[1:], gradient)
        tape.record(store_gradient, gradient, d_weight, accumulate)

    def record_feature_gradient(self, tape: Tape, d_outputs: Array, d_features: Array) -> None:
        """Record the addition of the gradient of `features` to `d_features`."""
        tape.record(backpropagate_to_features, d_outputs, self.weight, self.features, self.knots, self.bins, d_features)

    def _allocate_table(self) -> Array:
        return allocate_aligned_zeros(
            (self.knots.shape[1], get_row_stride(len(self.weight) + LANES)), self.weight.dtype
        )

    def _get_feature_slices(self) -> list[tuple[slice, slice]]:
        """Return the units of each feature, and the whole SIMD vectors of a table that start at its first unit."""
        column_count = round_up(self.unit_count, LANES)
        starts = range(0, len(self.weight), self.unit_count)
        return [(slice(start, start + self.unit_count), slice(start, start + column_count)) for start in starts]
