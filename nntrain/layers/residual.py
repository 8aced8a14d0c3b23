"""The residual block."""

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.ops.window import Window
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.dense import Dense
from nntrain.layers.parameters import make_variance_scaling_initializer
from nntrain.layers.tile import Tile


class Residual(Layer):
    """Adds a skip connection around `branch`.

    The connection passes through `shortcut` if it is set, or else through a linear projection if `branch` changes the
    shape.
    """

    def __init__(self, name: str, input_shape: Shape, branch: Layer, shortcut: Layer | None = None) -> None:
        self.input_shape = input_shape
        self.branch = branch
        self.shape = branch.shape
        if shortcut is None and input_shape != self.shape:
            shortcut = _build_projection(f"{name}.projection", input_shape, self.shape)
        self.shortcut = shortcut
        self.children = [branch, shortcut] if shortcut else [branch]

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = branch(inputs) + shortcut(inputs), where a missing shortcut is the identity."""
        branch_outputs, branch_backward = self.branch.forward(tile, inputs)
        skipped, shortcut_backward = self.shortcut.forward(tile, inputs) if self.shortcut else (inputs, None)
        outputs = tile.allocate_outputs(*self.shape)
        tile.record(add_scaled, branch_outputs.ravel(), skipped.ravel(), 1.0, outputs.ravel())
        for summand in (branch_outputs, skipped):
            if summand is not inputs:
                tile.pool.release(summand)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Record d_inputs as the sum of the gradients through the branch and through the shortcut."""
            d_branch_outputs = tile.acquire_buffer(*self.shape)  # a copy of `d_outputs` that the branch may overwrite
            tile.record(add_scaled, d_outputs.ravel(), d_outputs.ravel(), 0.0, d_branch_outputs.ravel())
            d_branch_inputs = None if d_inputs is None else tile.acquire_buffer(*self.input_shape)
            branch_backward(d_branch_outputs, d_branch_inputs)
            tile.pool.release(d_branch_outputs)
            if shortcut_backward:
                shortcut_backward(d_outputs, d_inputs)
            if d_inputs is not None and d_branch_inputs is not None:
                d_shortcut_inputs = d_inputs if shortcut_backward else d_outputs
                tile.record(add_scaled, d_branch_inputs.ravel(), d_shortcut_inputs.ravel(), 1.0, d_inputs.ravel())
                tile.pool.release(d_branch_inputs)

        return outputs, backward


def _build_projection(name: str, input_shape: Shape, output_shape: Shape) -> Layer:
    """Return a bias-free linear map from `input_shape` to `output_shape`: a strided 1x1 convolution for images."""
    initializer = make_variance_scaling_initializer("lecun")
    if len(output_shape) == 1:
        return Dense(name, input_shape, output_shape[0], initializer, bias=False)
    from nntrain.layers.convolution import Convolution  # a table needs none of its algorithms

    _, input_height, input_width = input_shape
    channel_count, output_height, output_width = output_shape
    stride_y, top, bottom = _compute_subsampling(input_height, output_height)
    stride_x, left, right = _compute_subsampling(input_width, output_width)
    window = Window((1, 1), (stride_y, stride_x), padding_before=(top, left), padding_after=(bottom, right))
    return Convolution(name, input_shape, channel_count, window, initializer, bias=False)


def _compute_subsampling(input_size: int, output_size: int) -> tuple[int, int, int]:
    """Return the (stride, padding before, padding after) that select `output_size` centered pixels of `input_size`."""
    max_stride = (input_size - 1) // max(output_size - 1, 1)
    stride = max(1, min(ceil_div(input_size, output_size), max_stride))
    excess = input_size - ((output_size - 1) * stride + 1)
    crop_before = excess // 2
    crop_after = excess - crop_before
    return stride, -crop_before, -crop_after
