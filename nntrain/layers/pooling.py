"""Max pooling and average pooling.

Kernels take images as (channels, vectors) arrays. Element `tap` of window `i` is the vector at indices[tap, i].
"""

import math
from functools import cached_property

from nntrain.dataset import Array
from nntrain.engine.language import Constexpr, Scalars, Vectors, splat, where
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.engine.ops.window import PADDING_INDEX, Window, load_tap
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile
from nntrain.layers.windows import flatten_pixels, record_windows


def compute_max_pool(
    inputs: Vectors, gate_inputs: Vectors, indices: Scalars, outputs: Vectors, argmax: Vectors
) -> None:
    """Write the input at the first maximum of `gate_inputs` in each window to `outputs`, and its tap to `argmax`."""
    for channel in range(len(inputs)):
        for i in range(indices.shape[1]):
            max_gate = gate_inputs[channel, indices[0, i]]
            value = inputs[channel, indices[0, i]]
            max_tap = splat(inputs, 0)
            for tap in range(1, len(indices)):
                index = indices[tap, i]
                candidate = gate_inputs[channel, index]
                is_not_greater = candidate <= max_gate
                max_gate = where(is_not_greater, max_gate, candidate)
                max_tap = where(is_not_greater, max_tap, tap)
                value = where(is_not_greater, value, inputs[channel, index])
            outputs[channel, i] = value
            argmax[channel, i] = max_tap


def compute_average_pool(inputs: Vectors, indices: Scalars, outputs: Vectors) -> None:
    for channel in range(len(inputs)):
        for i in range(indices.shape[1]):
            window_sum = splat(inputs, 0)
            for tap in range(len(indices)):
                window_sum += load_tap(inputs, channel, indices[tap, i])
            outputs[channel, i] = window_sum * (1 / len(indices))


def backpropagate_pool(
    is_max: Constexpr, d_outputs: Vectors, argmax: Vectors, indices: Scalars, accumulate: int, d_inputs: Vectors
) -> None:
    """Route `d_outputs` to the `argmax` of each window if `is_max`, or else divide it equally over the taps."""
    for channel in range(len(d_outputs)):
        for i in range(indices.shape[1]):
            d_output = d_outputs[channel, i]
            max_tap = argmax[channel, i]
            for tap in range(len(indices)):
                d_input = where(max_tap == tap, d_output, 0) if is_max else d_output * (1 / len(indices))
                index = indices[tap, i]
                if is_max or index != PADDING_INDEX:
                    d_inputs[channel, index] = d_inputs[channel, index] + d_input if accumulate else d_input


class Pool(Layer):
    """Takes the maximum of each `window` if `is_max`, or else the mean. `flatten` drops the axes of a 1x1 output.

    The maximum ignores the padding, and the mean counts it as zeros.
    """

    def __init__(self, input_shape: Shape, window: Window, is_max: bool, flatten: bool = False) -> None:
        self.input_shape = input_shape
        self.window = window
        self.is_max = is_max
        self.shape = input_shape[:1] if flatten else (input_shape[0], *window.get_output_size(input_shape))
        # If every input is in exactly one window, the backward pass can overwrite `d_inputs` without clearing it.
        has_disjoint_windows = window.size == window.stride and not any(window.paddings)
        self._is_partition = has_disjoint_windows and self.mac_count == math.prod(input_shape)

    @property
    def mac_count(self) -> int:
        return math.prod(self.shape) * math.prod(self.window.size)

    @cached_property
    def cropped(self) -> Pool:
        """This unpadded layer, for inputs without the last rows and columns that no window reads."""
        axes = zip(self.window.get_output_size(self.input_shape), self.window.stride, self.window.size, strict=True)
        size = ((count - 1) * stride + length for count, stride, length in axes)
        return Pool((self.shape[0], *size), self.window, self.is_max, flatten=len(self.shape) == 1)

    def record_forward(self, tile: Tile, inputs: Array) -> tuple[Array, Array, Array]:
        """Record the forward pass, and return the outputs, the tap of each maximum, and the table of the windows."""
        outputs = tile.allocate_outputs(*self.shape)
        y = argmax = flatten_pixels(outputs)  # the backward kernel of the mean ignores `argmax`
        # Repeating a pixel of the window in place of the padding does not change the maximum.
        with record_windows(tile, inputs, self.input_shape, self.window, clamp=self.is_max) as (x, indices):
            if self.is_max:
                argmax = flatten_pixels(tile.allocate_outputs(*self.shape))
                tile.record(compute_max_pool, x, tile.get_gate_input(self, x), indices, y, argmax)
                tile.pool.release(argmax)
            else:
                tile.record(compute_average_pool, x, indices, y)
        return outputs, argmax, indices

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        outputs, argmax, indices = self.record_forward(tile, inputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            assert d_inputs is not None  # without parameters, the layer is only backpropagated for `d_inputs`
            accumulate = not self._is_partition
            if accumulate:
                tile.record(fill_zeros, d_inputs.ravel())
            d_y = flatten_pixels(d_outputs)
            tile.record(backpropagate_pool, self.is_max, d_y, argmax, indices, accumulate, flatten_pixels(d_inputs))

        return outputs, backward


def build_global_pool(input_shape: Shape, is_max: bool = False) -> Pool:
    """Return the layer that reduces each channel of `input_shape` to its maximum if `is_max`, or else to its mean."""
    _, height, width = input_shape
    return Pool(input_shape, Window((height, width), (height, width)), is_max, flatten=True)
