"""The three matrix products of a fully connected layer, each dispatched to the fastest micro-kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import DTypeLike

from nntrain.dataset import Array
from nntrain.engine.buffers import ALIGNMENT, allocate_aligned_zeros, get_row_stride, round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vectors, allocate_registers, reduce_sum
from nntrain.engine.ops.elementwise import copy_array, copy_transposed, load_transposed_block
from nntrain.engine.ops.matmul import OVERWRITE, Matrix, record_matmul, record_matmul_transposed
from nntrain.engine.ops.sparse_matmul import is_sparse_matmul_faster, record_sparse_matmul
from nntrain.engine.tape import Tape

MIN_SPARSE_FORWARD_EXAMPLES = 32  # a sparse forward pass transposes the weights, a cost that its examples share
MAX_DOT_PRODUCT_UNITS = 4  # for so few units, horizontal sums cost less than transposing the inputs
MIN_DOT_PRODUCT_EXAMPLES = 4 * LANES
GEMV_BLOCK_HEIGHT = 4  # independent sums hide the latency of a multiply-add


def gemv(weight: Vectors, inputs: Vectors, bias: Scalars, outputs: Vectors) -> None:
    """Compute weight @ inputs + bias for one example, vectorized along the inputs, and broadcast it to every lane."""
    last_unit = len(weight) - 1
    for first_unit in range(0, len(weight), GEMV_BLOCK_HEIGHT):
        lane_sums = allocate_registers(weight, GEMV_BLOCK_HEIGHT, 1)
        for i in range(len(inputs)):
            for r in range(GEMV_BLOCK_HEIGHT):
                lane_sums[r, 0] += weight[min(first_unit + r, last_unit), i] * inputs[i]
        for r in range(GEMV_BLOCK_HEIGHT):
            unit = min(first_unit + r, last_unit)
            outputs[unit, 0] = reduce_sum(lane_sums[r, 0]) + bias[unit]


def transpose_and_add_bias(source: Vectors, bias: Scalars, outputs: Vectors) -> None:
    """Compute outputs[unit, n] = source[n, unit] + bias[unit]."""
    for first_unit in range(0, len(outputs), LANES):
        for n in range(0, len(source), LANES):
            block = allocate_registers(outputs, LANES, 1)
            load_transposed_block(source, n, first_unit // LANES, block)
            for lane in range(LANES):
                if first_unit + lane < len(outputs):
                    outputs[first_unit + lane, n // LANES] = block[lane, 0] + bias[first_unit + lane]


def allocate_matrix(row_count: int, length: int, dtype: DTypeLike) -> Array:
    """Return zeros with rows of `length` elements that are padded to a multiple of `ALIGNMENT`."""
    return allocate_aligned_zeros((row_count, get_row_stride(length)), dtype)[:, : round_up(length, ALIGNMENT)]


class GradientFactors(NamedTuple):
    """The two factors of d_weight = d_outputs @ inputs^T."""

    d_outputs: Array  # (units, lanes), with zeros in the padding lanes
    transposed_inputs: Array  # (lanes, features), with each row zero-padded to a multiple of `ALIGNMENT`
    example_count: int  # lanes beyond this count are always padding
    feature_count: int
    is_sparse: bool  # about half of `d_outputs` is zero

    def select_lanes(self, lanes: slice) -> GradientFactors:
        return self._replace(d_outputs=self.d_outputs[:, lanes], transposed_inputs=self.transposed_inputs[lanes])

    def record_product(
        self, tape: Tape, units: slice, d_weight: Array, accumulate: Array = OVERWRITE, is_output_shared: bool = False
    ) -> None:
        """Record d_weight (+)= d_outputs[units] @ inputs^T."""
        columns = slice(round_up(self.feature_count, LANES))
        a = self.d_outputs[units]
        b = self.transposed_inputs[:, columns]
        if self.is_sparse and is_sparse_matmul_faster(self.feature_count, a.itemsize):
            record_sparse_matmul(tape, a, b, d_weight[:, columns], accumulate, is_output_shared)
        else:
            examples = slice(self.example_count)
            record_matmul(tape, a[:, examples], b[examples], d_weight[:, columns], None, accumulate, is_output_shared)


@dataclass
class LinearOp:
    """Records outputs = weight @ inputs + bias and its gradients.

    Activations and their gradients are (features, examples) arrays. `weight` and `d_weight` are (units, features)
    arrays whose rows are zero-padded to a multiple of `ALIGNMENT`.
    """

    max_examples: int  # columns beyond this count are always padding
    has_sparse_inputs: bool  # about half of `inputs` is zero, as it is after a ReLU
    has_sparse_d_outputs: bool  # about half of `d_outputs` is zero, as it is before a ReLU
    is_d_weight_shared: bool  # other threads read `d_weight`
    deferred_factors: GradientFactors | None = None  # if set, these are stored instead of computing `d_weight`
    _transposed_inputs: Array | None = None  # set if the forward pass recorded them

    def record_forward(self, tape: Tape, weight: Array, inputs: Array, bias: Array, outputs: Array) -> None:
        """Record outputs = weight @ inputs + bias."""
        if self.max_examples == 1:
            tape.record(gemv, weight, self._record_transposed_inputs(tape, inputs)[0], bias, outputs)
        elif self._should_skip_zero_inputs(inputs, outputs):
            outputs_transposed = self._allocate_transposed(outputs)
            record_sparse_matmul(tape, self._record_transposed_inputs(tape, inputs), weight.T, outputs_transposed)
            tape.record(transpose_and_add_bias, outputs_transposed, bias, outputs)
        else:
            record_matmul(tape, weight[:, : len(inputs)], inputs, outputs, bias)

    def record_weight_gradient(
        self, tape: Tape, d_outputs: Array, inputs: Array, d_weight: Array, accumulate: Array
    ) -> None:
        """Record d_weight (+)= d_outputs @ inputs^T."""
        if self.deferred_factors:
            self._record_transposed_inputs(tape, inputs)
            tape.record(copy_array, d_outputs[None], self.deferred_factors.d_outputs[None])
        elif self._should_skip_zeros(inputs) and self._transposed_inputs is None:
            # Transposing one panel at a time keeps it in the L1 cache.
            record_sparse_matmul(tape, d_outputs, inputs.T, d_weight, accumulate, self.is_d_weight_shared)
        elif len(d_outputs) <= MAX_DOT_PRODUCT_UNITS and self.max_examples >= MIN_DOT_PRODUCT_EXAMPLES:
            record_matmul_transposed(tape, d_outputs, Matrix.from_array(inputs), d_weight[:, : len(inputs)], accumulate)
        else:
            transposed_inputs = self._record_transposed_inputs(tape, inputs)
            factors = GradientFactors(
                d_outputs, transposed_inputs, self.max_examples, len(inputs), self.has_sparse_d_outputs
            )
            factors.record_product(tape, slice(None), d_weight, accumulate, self.is_d_weight_shared)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        """Record d_inputs = weight^T @ d_outputs."""
        if self._should_skip_zeros(d_inputs):
            # Only zeros in the left operand can be skipped, so compute d_inputs^T = d_outputs^T @ weight.
            d_inputs_transposed = self._allocate_transposed(d_inputs)
            d_outputs_transposed = self._allocate_transposed(d_outputs)
            tape.record(copy_transposed, d_outputs, d_outputs_transposed)
            record_sparse_matmul(tape, d_outputs_transposed, weight, d_inputs_transposed)
            tape.record(copy_transposed, d_inputs_transposed, d_inputs)
        else:
            record_matmul(tape, weight[:, : len(d_inputs)].T, d_outputs, d_inputs)

    def _should_skip_zero_inputs(self, inputs: Array, outputs: Array) -> bool:
        is_amortized = self.max_examples == inputs.shape[1] >= MIN_SPARSE_FORWARD_EXAMPLES
        return self.has_sparse_inputs and is_amortized and is_sparse_matmul_faster(len(outputs), inputs.itemsize)

    def _should_skip_zeros(self, inputs: Array) -> bool:
        return self.has_sparse_d_outputs and is_sparse_matmul_faster(len(inputs), inputs.itemsize)

    def _allocate_transposed(self, array: Array) -> Array:
        """Return zeros for the transpose of `array`: one row per example, padded to a multiple of `ALIGNMENT`."""
        return allocate_matrix(self.max_examples, len(array), array.dtype)

    def _record_transposed_inputs(self, tape: Tape, inputs: Array) -> Array:
        """Return the transpose of `inputs`, with one row per lane. Only the first call records the copy."""
        if self._transposed_inputs is None:
            if self.deferred_factors:
                self._transposed_inputs = self.deferred_factors.transposed_inputs
            else:
                self._transposed_inputs = allocate_matrix(inputs.shape[1], len(inputs), inputs.dtype)
            tape.record(copy_transposed, inputs, self._transposed_inputs[: self.max_examples])
        return self._transposed_inputs
