"""The 2-D convolution (cross-correlation) layer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial

from nntrain.dataset import Array
from nntrain.engine.host import LANES
from nntrain.engine.ops.conv2d import Conv2dGradientOp, Conv2dOp, GroupedConv2dOp, ImplicitConv2dOp
from nntrain.engine.ops.depthwise_conv2d import DepthwiseConv2dOp
from nntrain.engine.ops.direct_depthwise_conv2d import DIRECT_WINDOWS, DirectDepthwiseConv2dOp
from nntrain.engine.ops.packed_conv2d import MIN_PACKED_FILTERS, PackedConv2dOp
from nntrain.engine.ops.sparse_conv2d import select_pointwise_op
from nntrain.engine.ops.window import Window
from nntrain.engine.ops.winograd_conv2d import WinogradConv2dOp, is_winograd_faster
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.batch_norm import BatchNorm
from nntrain.layers.dense import Affine
from nntrain.layers.folded_convolution import FoldedConvolution
from nntrain.layers.parameters import Initializer
from nntrain.layers.pooled_convolution import PooledConvolution, is_gradient_sparse
from nntrain.layers.pooling import Pool
from nntrain.layers.tile import Tile
from nntrain.layers.windows import flatten_pixels, record_windows


class Convolution(Affine):
    """Applies the same affine map to every `window` patch of an image, with one output channel per filter.

    The channels and the filters are divided into `group_count` groups, and a filter reads only its group's channels.
    """

    def __init__(
        self,
        name: str,
        input_shape: Shape,
        filter_count: int,
        window: Window,
        initializer: Initializer,
        bias: bool = True,
        group_count: int = 1,
    ) -> None:
        super().__init__(name, (filter_count, input_shape[0] // group_count, *window.size), initializer, bias)
        self.input_shape = input_shape
        self.window = window
        self.group_count = group_count
        self.shape = (filter_count, *window.get_output_size(input_shape))

    def fuse_with(self, successor: Layer, tile: Tile) -> Layer | None:
        if isinstance(successor, BatchNorm) and not (tile.training and successor.uses_batch_statistics):
            return FoldedConvolution(self, successor)
        if isinstance(successor, Pool) and is_gradient_sparse(successor):
            return PooledConvolution(self, successor) if self.group_count == 1 and _has_example_lanes(tile) else None
        return None

    def crop_outputs(self, shape: Shape) -> Convolution:
        """Return a layer with the same parameters that computes only the top left `shape` of the outputs."""
        cropped = copy(self)
        cropped.shape = shape
        axes = zip(self.window.padding_after, self.window.stride, self.shape[1:], shape[1:], strict=True)
        bottom, right = (padding - stride * (length - new_length) for padding, stride, length, new_length in axes)
        cropped.window = self.window._replace(padding_after=(bottom, right))
        return cropped

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = W @ patches + b, where patches = im2col(inputs)."""
        weight = tile.get_value(self.weight, padded=True)
        outputs = tile.allocate_outputs(*self.shape)
        with self.select_op(tile, inputs) as op:
            op.record_forward(tile.tape, weight, self.get_bias(tile), flatten_pixels(outputs), -math.inf)
        return outputs, partial(self.record_backward, tile, op)

    def record_backward(self, tile: Tile, op: Conv2dGradientOp, d_outputs: Array, d_inputs: Array | None) -> None:
        """Record db = sum(d_outputs), dW = d_outputs @ patches^T and d_inputs = col2im(W^T @ d_outputs)."""
        d_outputs = flatten_pixels(d_outputs)
        self.record_bias_gradient(tile, d_outputs)
        if self.weight.trainable:
            d_weight = tile.get_gradient(self.weight, padded=True)
            op.record_weight_gradient(tile.tape, d_outputs, d_weight, tile.accumulate)
        if d_inputs is not None:
            weight = tile.get_value(self.weight, padded=True)
            op.record_input_gradient(tile.tape, weight, d_outputs, flatten_pixels(d_inputs))

    @contextmanager
    def select_op(self, tile: Tile, inputs: Array, has_relu: bool = False) -> Iterator[Conv2dOp]:
        """Yield the fastest algorithm for `inputs`. The forward pass must be recorded inside the `with` block.

        With `has_relu`, the gradient of the outputs is sparse.
        """
        filter_count = self.shape[0]
        has_example_lanes = _has_example_lanes(tile)
        if self.group_count == 1:
            if has_example_lanes and is_winograd_faster(self.window, self.input_shape, filter_count):
                yield WinogradConv2dOp(inputs, self.window, tile.pool)
                return
            if filter_count < MIN_PACKED_FILTERS and not tile.has_pixel_lanes:
                yield ImplicitConv2dOp(tile.tape, inputs, self.window)
                return
        is_depthwise = self.group_count == filter_count == len(inputs)
        if is_depthwise and has_example_lanes and self.window in DIRECT_WINDOWS:
            yield DirectDepthwiseConv2dOp(inputs, self.window, tile.pool)
            return
        with record_windows(tile, inputs, self.input_shape, self.window) as (source, indices):
            if is_depthwise:
                yield DepthwiseConv2dOp(source, indices, tile.pool)
            elif self.group_count == 1 and has_example_lanes and self.window.is_pointwise:
                is_rectified = any(inputs is buffer for buffer in tile.rectified_buffers)
                yield select_pointwise_op(
                    PackedConv2dOp(source, indices, tile.pool), filter_count, is_rectified, has_relu
                )
            else:
                groups = source.reshape(self.group_count, -1, source.shape[1])
                yield GroupedConv2dOp([PackedConv2dOp(group, indices, tile.pool) for group in groups])


def _has_example_lanes(tile: Tile) -> bool:
    """Return whether each pixel of `tile` is one vector, with an example in each lane."""
    return tile.width == LANES and not tile.has_pixel_lanes
