"""The fully connected layer."""

import math

from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat
from nntrain.engine.ops.linear import LinearOp
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.parameters import Initializer, Parameter, make_constant_initializer
from nntrain.layers.tile import Tile, accumulate_gradient


def compute_bias_gradient(d_outputs: Vectors, d_bias: Scalars, accumulate: Scalars) -> None:
    """Compute d_bias[unit] (+)= sum(d_outputs[unit])."""
    for unit in range(len(d_outputs)):
        lane_sums = splat(d_outputs, 0)
        for n in range(d_outputs.shape[1]):
            lane_sums += d_outputs[unit, n]
        accumulate_gradient(d_bias, unit, reduce_sum(lane_sums), accumulate)


class Affine(Layer):
    """The base class of layers with a (units, ...) `weight` and an optional (units,) `bias`.

    A layer that is followed by batch normalization needs no bias.
    """

    def __init__(self, name: str, weight_shape: Shape, initializer: Initializer, bias: bool) -> None:
        self.weight = Parameter(f"{name}.weight", weight_shape, "weight", initializer)
        self.bias = Parameter(f"{name}.bias", weight_shape[:1], "bias", make_constant_initializer(0)) if bias else None
        self.parameters = [self.weight, self.bias] if self.bias else [self.weight]

    @property
    def mac_count(self) -> int:
        return self.weight.size * math.prod(self.shape[1:])

    def get_bias(self, tile: Tile) -> Array:
        """Return the bias vector, or zeros if the layer has no bias."""
        return tile.get_value(self.bias) if self.bias else allocate_aligned_zeros(self.shape[:1], tile.dtype)

    def record_bias_gradient(self, tile: Tile, d_outputs: Array) -> None:
        if self.bias and self.bias.trainable:
            d_bias = tile.get_gradient(self.bias)
            tile.record(compute_bias_gradient, d_outputs.reshape(len(d_outputs), -1), d_bias, tile.accumulate)


class Dense(Affine):
    """Applies an affine map to the flattened inputs.

    Set `precedes_relu` if the next layer is a ReLU, so that the backward pass can skip the zeros in `d_outputs`.
    With `follows_relu`, which `Network` sets, the forward pass skips the zeros in the inputs during training.
    """

    follows_relu = False

    def __init__(
        self,
        name: str,
        input_shape: Shape,
        unit_count: int,
        initializer: Initializer,
        bias: bool = True,
        precedes_relu: bool = False,
    ) -> None:
        super().__init__(name, (unit_count, math.prod(input_shape)), initializer, bias)
        self.shape = (unit_count,)
        self.precedes_relu = precedes_relu

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = W @ inputs + b, with one example per column."""
        linear = LinearOp(
            tile.max_examples,
            has_sparse_inputs=self.follows_relu and tile.training,
            has_sparse_d_outputs=self.precedes_relu,
            is_d_weight_shared=tile.thread_count > 1,
            deferred_factors=tile.deferred_factors.get(self.weight),
        )
        inputs = inputs.reshape(-1, tile.width)
        weight = tile.get_value(self.weight, padded=True)
        outputs = tile.allocate_buffer(*self.shape)
        linear.record_forward(tile.tape, weight, inputs, self.get_bias(tile), outputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Record db = sum(d_outputs), dW = d_outputs @ inputs^T and d_inputs = W^T @ d_outputs."""
            self.record_bias_gradient(tile, d_outputs)
            if self.weight.trainable:
                d_weight = tile.get_gradient(self.weight, padded=True)
                linear.record_weight_gradient(tile.tape, d_outputs, inputs, d_weight, tile.accumulate)
            if d_inputs is not None:
                linear.record_input_gradient(tile.tape, weight, d_outputs, d_inputs.reshape(inputs.shape))

        return outputs, backward
