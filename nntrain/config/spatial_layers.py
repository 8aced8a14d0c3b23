"""Specs of the layers that slide a window over an image or a signal."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from nntrain.config.initializers import build_initializer
from nntrain.config.layer_base import HiddenSpec, LinearBlockSpec, UnitCount
from nntrain.engine.ops.window import Pair, Window, compute_same_padding
from nntrain.errors import ConfigError
from nntrain.layers.base import Layer, Shape
from nntrain.layers.parameters import make_constant_initializer
from nntrain.layers.pooling import Pool, build_global_pool

Size = Annotated[int, Field(ge=1, le=10_000)]
Padding = Annotated[int, Field(ge=0, le=10_000)]
Size2d = Size | Annotated[list[Size], Field(min_length=2, max_length=2)]
Padding2d = Padding | Annotated[list[Padding], Field(min_length=2, max_length=2)]


class ConvSpec(LinearBlockSpec):
    """A convolution over an image (2D) or a signal (1D)."""

    type: Literal["conv"]
    filters: UnitCount
    """The number of filters, which is the number of output channels."""
    size: Size2d
    """The kernel size: one integer or [height, width]. For a signal, whose height is 1, one integer is the width."""
    stride: Size2d = 1
    """The stride of the convolution: one integer or [vertical, horizontal]."""
    padding: Literal["valid", "same"] | Padding2d = "valid"
    """The zero padding: none (valid), enough to preserve the spatial size (same), or an amount on each side, as one
    integer or [vertical, horizontal]."""
    groups: UnitCount = 1
    """The number of groups into which the channels and the filters are divided. A filter reads only the channels of
    its group. With as many groups and filters as channels, the convolution is depthwise."""
    weights: list[list[list[float | list[float]]]] | None = None
    """The initial kernels, as nested lists of shape (filters, height, width), shared by all input channels, or
    (filters, channels per group, height, width)."""

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        assert self.init
        from nntrain.layers.convolution import Convolution  # a table needs none of its algorithms

        window = self._build_window(input_shape)
        _check_window_fits(window, input_shape, "kernel", "add padding, or reduce `size`")
        channel_count = input_shape[0]
        if channel_count % self.groups or self.filters % self.groups:
            message = f"{self.groups} must divide the {channel_count} input channels and the {self.filters} filters"
            raise ConfigError(message, ("groups",))
        if self.weights:
            initializer = make_constant_initializer(self._parse_weights(channel_count // self.groups, window.size))
        else:
            initializer = build_initializer(self.init)
        convolution = Convolution(
            name, input_shape, self.filters, window, initializer, not self.batch_norm, self.groups
        )
        return self._build_linear_block(name, convolution)

    def _build_window(self, input_shape: Shape) -> Window:
        kernel_size = _expand_to_pair(self.size, input_shape)
        stride = _expand_to_pair(self.stride, input_shape)
        if self.padding == "same":
            return compute_same_padding(input_shape, kernel_size, stride)
        padding = (0, 0) if self.padding == "valid" else _expand_to_pair(self.padding, input_shape, signal_y=0)
        return Window(kernel_size, stride, padding, padding)

    def _parse_weights(self, channel_count: int, kernel_size: Pair) -> np.ndarray:
        """Return `weights` as an array of shape (filters, 1 or channel_count, *kernel_size)."""
        try:
            weights = np.array(self.weights, np.float64)
        except ValueError:
            raise ConfigError(
                "the nested lists are ragged",
                ("weights",),
                hint="all kernels must have the same shape",
            ) from None
        shared_shape = (self.filters, *kernel_size)
        per_channel_shape = (self.filters, channel_count, *kernel_size)
        if weights.shape not in (shared_shape, per_channel_shape):
            raise ConfigError(
                f"the weights have shape {weights.shape}",
                ("weights",),
                hint=f"expected (filters, height, width) = {shared_shape} or (filters, channels, height, width) = "
                f"{per_channel_shape}",
            )
        return weights.reshape(self.filters, -1, *kernel_size)


class PoolSpec(HiddenSpec):
    """Max pooling or average pooling over each window, per channel."""

    type: Literal["max_pool", "average_pool"]
    size: Size2d = 2
    """The size of the pooling window: one integer or [height, width]."""
    stride: Size2d | None = None
    """The stride of the pooling window. By default equal to size."""
    padding: Padding2d = 0
    """The padding on each side, as one integer or [vertical, horizontal], up to half of size. max_pool ignores the
    padding, and average_pool counts it as zeros."""

    def with_defaults(self) -> Self:
        return self.model_copy(update={"stride": self.stride or self.size})

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        size = _expand_to_pair(self.size, input_shape)
        padding = _expand_to_pair(self.padding, input_shape, signal_y=0)
        if any(2 * amount > length for amount, length in zip(padding, size, strict=True)):
            raise ConfigError(f"{self.padding} exceeds half of the size {self.size}", ("padding",), hint="reduce it")
        window = Window(size, _expand_to_pair(self.stride or self.size, input_shape), padding, padding)
        _check_window_fits(window, input_shape, "pooling window", "reduce `size`, or remove this layer")
        return [Pool(input_shape, window, is_max=self.type == "max_pool")]


class GlobalPoolSpec(HiddenSpec):
    """Global pooling reduces each channel to its mean or its maximum."""

    type: Literal["global_average_pool", "global_max_pool"]

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        check_is_spatial(input_shape)
        return [build_global_pool(input_shape, is_max=self.type == "global_max_pool")]


def check_is_spatial(input_shape: Shape) -> None:
    if len(input_shape) != 3:
        raise ConfigError(
            f"this layer requires an image or a signal, but its input is a vector of {input_shape[0]} features",
            hint="move it before the dense layers, or set data.shape if the columns are pixels or signal samples",
        )


def _expand_to_pair(value: int | list[int], input_shape: Shape, signal_y: int = 1) -> Pair:
    """Return `value` as (y, x). For a signal (height 1), an integer `value` becomes (`signal_y`, `value`)."""
    check_is_spatial(input_shape)
    if isinstance(value, list):
        return value[0], value[1]
    _, height, width = input_shape
    is_signal = height == 1 and width > 1
    return (signal_y, value) if is_signal else (value, value)


def _check_window_fits(window: Window, input_shape: Shape, window_name: str, hint: str) -> None:
    if min(window.get_output_size(input_shape)) < 1:
        _, height, width = input_shape
        window_height, window_width = window.size
        raise ConfigError(
            f"a {window_height}x{window_width} {window_name} does not fit a {height}x{width} input", hint=hint
        )
