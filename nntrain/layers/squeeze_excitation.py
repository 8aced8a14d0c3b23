"""The squeeze-and-excitation block of Hu et al. (2018). Kernels take images as (channels, pixels, examples) arrays."""

from nntrain.dataset import Array
from nntrain.engine.language import Vectors, splat
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile


def scale_channels(inputs: Vectors, factors: Vectors, accumulate: int, outputs: Vectors) -> None:
    """Compute outputs[channel, pixel] (+)= inputs[channel, pixel] * factors[channel]."""
    for channel in range(len(inputs)):
        for pixel in range(inputs.shape[1]):
            for n in range(inputs.shape[2]):
                product = inputs[channel, pixel, n] * factors[channel, n]
                outputs[channel, pixel, n] = outputs[channel, pixel, n] + product if accumulate else product


def compute_factor_gradient(inputs: Vectors, d_outputs: Vectors, d_factors: Vectors) -> None:
    for channel in range(len(inputs)):
        for n in range(inputs.shape[2]):
            total = splat(inputs, 0)
            for pixel in range(inputs.shape[1]):
                total += inputs[channel, pixel, n] * d_outputs[channel, pixel, n]
            d_factors[channel, n] = total


class SqueezeExcitation(Layer):
    """Multiplies each channel of an image by a factor, which `excitation` computes from the whole image."""

    def __init__(self, shape: Shape, excitation: Layer) -> None:
        self.shape = shape
        self.excitation = excitation
        self.children = [excitation]

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = inputs * excitation(inputs)."""
        factors, excitation_backward = self.excitation.forward(tile, inputs)
        outputs = tile.allocate_outputs(*self.shape)
        x = inputs.reshape(len(inputs), -1, tile.width)
        tile.record(scale_channels, x, factors, False, outputs.reshape(x.shape))

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Record d_inputs as the gradient through the factors, plus d_outputs * factors."""
            d_y = d_outputs.reshape(x.shape)
            d_factors = tile.allocate_buffer(len(factors))
            tile.record(compute_factor_gradient, x, d_y, d_factors)
            excitation_backward(d_factors, d_inputs)
            if d_inputs is not None:
                tile.record(scale_channels, d_y, factors, True, d_inputs.reshape(x.shape))

        return outputs, backward
