"""A convolution and the max pooling that follows it, without the arithmetic for values that the pooling discards."""

import math
from functools import partial
from typing import TYPE_CHECKING

from nntrain.dataset import Array
from nntrain.engine.ops.pooled_conv2d import is_fused_pooling_faster, record_pooled_convolution
from nntrain.engine.ops.pooled_gradient import PooledGradientOp
from nntrain.layers.base import Backward, Layer
from nntrain.layers.pooling import Pool
from nntrain.layers.tile import Tile
from nntrain.layers.windows import flatten_pixels

if TYPE_CHECKING:
    from nntrain.layers.convolution import Convolution

MIN_DOWNSAMPLING = 4  # pixels of the convolution per pooled pixel; with fewer, a dense backward pass is faster


def is_gradient_sparse(pool: Pool) -> bool:
    """Return whether `pool` takes unpadded maxima, and discards enough of its inputs for `PooledConvolution`."""
    return pool.is_max and not any(pool.window.paddings) and math.prod(pool.window.stride) >= MIN_DOWNSAMPLING


class PooledConvolution(Layer):
    """Computes the ungrouped `convolution` and then `pool`, on a tile with an example in each lane."""

    def __init__(self, convolution: Convolution, pool: Pool) -> None:
        self.convolution = convolution
        self.pool = pool
        self.children = [convolution, pool]
        self.shape = pool.shape

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        outputs, argmax = self._record_forward(tile, inputs)
        argmax = argmax.reshape(len(argmax), *self.pool.window.get_output_size(self.pool.input_shape), -1)
        op = PooledGradientOp(inputs, self.convolution.window, argmax, self.pool.window, tile.pool)
        return outputs, partial(self.convolution.record_backward, tile, op)

    def _record_forward(self, tile: Tile, inputs: Array) -> tuple[Array, Array]:
        """Record the forward pass, and return the outputs and the tap of each maximum."""
        pool = self.pool.cropped
        convolution = self.convolution.crop_outputs(pool.input_shape)
        if not is_fused_pooling_faster(convolution.window, convolution.input_shape, self.shape[0], pool.window):
            images, _ = convolution.forward(tile, inputs)
            outputs, argmax, _ = pool.record_forward(tile, images)
            tile.pool.release(images)
            return outputs, argmax
        outputs = tile.allocate_outputs(*self.shape)
        own_argmax = flatten_pixels(tile.allocate_outputs(*self.shape))
        argmax = tile.get_gate_input(self.pool, own_argmax)
        parameters = tile.get_value(convolution.weight), convolution.get_bias(tile)
        windows = self.convolution.window, pool.window
        record_pooled_convolution(
            tile.tape, inputs, *windows, *parameters, flatten_pixels(outputs), argmax, argmax is not own_argmax
        )
        tile.pool.release(own_argmax)
        return outputs, argmax
