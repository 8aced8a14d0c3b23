"""Compares each convolution algorithm with the NumPy oracle, on random shapes that span several panels."""

import math

import numpy as np
import pytest

from nntrain.engine.buffers import ALIGNMENT, BufferPool, round_up
from nntrain.engine.host import LANES
from nntrain.engine.ops import packed_conv2d, winograd_conv2d
from nntrain.engine.ops.depthwise_conv2d import DepthwiseConv2dOp
from nntrain.engine.ops.direct_depthwise_conv2d import DirectDepthwiseConv2dOp
from nntrain.engine.ops.matmul import ACCUMULATE
from nntrain.engine.ops.packed_conv2d import PackedConv2dOp
from nntrain.engine.ops.pooled_gradient import PooledGradientOp
from nntrain.engine.ops.sparse_conv2d import SparseGradientConv2dOp, SparseInputsConv2dOp
from nntrain.engine.ops.window import POINTWISE, Window, get_window_indices
from nntrain.engine.ops.winograd_conv2d import WinogradConv2dOp
from tests import oracles
from tests.engine.helpers import record_and_replay


def flatten_images(images):
    """Convert (examples, channels, height, width) `images` to the layout of the engine."""
    return np.ascontiguousarray(np.moveaxis(images, 0, -1)).reshape(images.shape[1], -1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("algorithm", ["packed", "depthwise", "winograd"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-5), (np.float64, 1e-12)])
def test_outputs_and_gradients_match_oracle(algorithm, dtype, tolerance, seed, monkeypatch):
    monkeypatch.setattr(packed_conv2d, "PANEL_BYTES", 4096)
    monkeypatch.setattr(packed_conv2d, "MAX_PANEL_DEPTH", 16)
    monkeypatch.setattr(winograd_conv2d, "MAX_CHUNK_BLOCKS", 8)
    monkeypatch.setattr(winograd_conv2d, "MAX_CHUNK_KERNELS", 0)
    monkeypatch.setattr(winograd_conv2d, "MIN_CHUNK_FILTERS", 16)
    rng = np.random.default_rng(seed)
    channel_count, filter_count, height, width = rng.integers(5, 20, 4).tolist()
    size, stride, padding = (tuple(rng.integers(low, high, 2).tolist()) for low, high in [(1, 6), (1, 4), (0, 3)])
    if algorithm == "winograd":
        size, stride = (3, 3), (1, 1)
        filter_count *= 2
    window = Window(size, stride, padding, padding)
    indices = get_window_indices(window, height, width)

    def build_op(inputs, pool):
        if algorithm == "winograd":
            return WinogradConv2dOp(inputs.reshape(channel_count, height, width, LANES), window, pool)
        return (DepthwiseConv2dOp if algorithm == "depthwise" else PackedConv2dOp)(inputs, indices, pool)

    x = rng.standard_normal((LANES, channel_count, height, width)).astype(dtype)
    check_against_oracle(build_op, x, None if algorithm == "depthwise" else filter_count, window, tolerance, rng)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 2)])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (6, 13), (9, 14), (4, 26)])
def test_direct_depthwise_matches_oracle(size, stride, height, width):
    rng = np.random.default_rng(width)
    window = Window((size, size), (stride, stride), (size // 2, size // 2), (size // 2, size // 2))
    x = rng.standard_normal((LANES, 3, height, width)).astype(np.float32)

    def build_op(inputs, pool):
        return DirectDepthwiseConv2dOp(inputs.reshape(3, height, width, LANES), window, pool)

    check_against_oracle(build_op, x, None, window, 3e-5, rng)


@pytest.mark.parametrize(("wide_count", "narrow_count", "side"), [(16, 16, 1), (80, 32, 3), (144, 48, 5), (128, 64, 4)])
@pytest.mark.parametrize("has_sparse_inputs", [True, False])
def test_sparse_pointwise_matches_oracle(has_sparse_inputs, wide_count, narrow_count, side):
    rng = np.random.default_rng(side)
    block_width = ALIGNMENT // LANES
    channel_count, filter_count = (wide_count, narrow_count) if has_sparse_inputs else (narrow_count, wide_count)
    x = rng.standard_normal((LANES, channel_count, side, side)).astype(np.float32)

    def build_op(inputs, pool):
        if has_sparse_inputs:
            return SparseInputsConv2dOp(inputs, pool, block_width)
        dense = PackedConv2dOp(inputs, get_window_indices(POINTWISE, side, side), pool)
        return SparseGradientConv2dOp(dense, block_width)

    check_against_oracle(build_op, np.maximum(x, 0), filter_count, POINTWISE, 3e-5, rng)


@pytest.mark.parametrize("seed", range(8))
def test_pooled_gradients_match_dense_gradients(seed):
    rng = np.random.default_rng(seed)
    channel_count, kernel_size = [(1, (5, 5)), (19, (3, 3))][seed % 2]  # each pair compiles its own kernels
    height, width = rng.integers(12, 24, 2).tolist()
    stride, padding, pool_size, pool_stride = (tuple(rng.integers(low, low + 2, 2).tolist()) for low in (1, 0, 2, 2))
    window = Window(kernel_size, stride, padding, padding)
    pool_window = Window(pool_size, pool_stride)
    filter_count = 5
    output_size = window.get_output_size((1, height, width))
    pooled_shape = (filter_count, *pool_window.get_output_size((1, *output_size)), LANES)
    argmax = rng.integers(math.prod(pool_size), size=pooled_shape)
    d_pooled = np.maximum(rng.standard_normal(pooled_shape, np.float32), 0)
    d_outputs = np.zeros((filter_count, *output_size, LANES), np.float32)
    f, y, x, lane = np.indices(pooled_shape)
    tap_y, tap_x = np.divmod(argmax, pool_size[1])
    np.add.at(d_outputs, (f, y * pool_stride[0] + tap_y, x * pool_stride[1] + tap_x, lane), d_pooled)
    inputs = rng.standard_normal((channel_count, height, width, LANES), np.float32)
    length = channel_count * math.prod(kernel_size)
    weight = np.pad(rng.standard_normal((filter_count, length), np.float32), ((0, 0), (0, -length % ALIGNMENT)))

    def compute_gradients(op, gradient):
        gradient = gradient.reshape(filter_count, -1)
        d_weight = weight.copy()
        d_inputs = np.full_like(inputs, np.nan).reshape(channel_count, -1)
        with record_and_replay() as tape:
            op.record_weight_gradient(tape, gradient, d_weight, ACCUMULATE)
            op.record_input_gradient(tape, weight, gradient, d_inputs)
        return d_weight, d_inputs

    sparse = PooledGradientOp(inputs, window, argmax.astype(np.float32), pool_window, make_pool_of_nans(np.float32))
    dense = PackedConv2dOp(inputs.reshape(channel_count, -1), get_window_indices(window, height, width), BufferPool())
    for actual, expected in zip(compute_gradients(sparse, d_pooled), compute_gradients(dense, d_outputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(), rtol=0, equal_nan=False)


def make_pool_of_nans(dtype):
    """Return a pool whose free blocks hold NaN, because the contents of a reused buffer must not matter."""
    pool = BufferPool()
    for block in [pool.acquire((1 << 18,), dtype) for _ in range(5)]:
        block[:] = np.nan
        pool.release(block)
    return pool


def check_against_oracle(build_op, x, filter_count, window, tolerance, rng):
    """Check the op `build_op(inputs, pool)` on the images `x`. A `filter_count` of None means depthwise.

    The output gradient is half zeros, and the input gradient is checked only where `x` is nonzero.
    """
    dtype = x.dtype
    channel_count = x.shape[1]
    group_count = 1 if filter_count else channel_count
    filter_count = filter_count or channel_count
    size, stride, padding, _ = map(list, window)
    layer = {"stride": stride, "padding": padding, "groups": group_count}
    x_direction = rng.standard_normal(x.shape).astype(dtype) * (x != 0)
    filters, direction = rng.standard_normal((2, filter_count, channel_count // group_count, *size)).astype(dtype)
    bias = rng.standard_normal(filter_count).astype(dtype)
    expected = oracles.apply_convolution(x.astype(float), filters, layer)
    d_outputs = (rng.standard_normal(expected.shape) * rng.integers(2, size=expected.shape)).astype(dtype)

    inputs = flatten_images(x)
    op = build_op(inputs, make_pool_of_nans(dtype))
    length = filters[0].size
    weight = np.zeros((filter_count, round_up(length, ALIGNMENT)), dtype)
    weight[:, :length] = filters.reshape(filter_count, -1)
    d_weight = weight.copy()
    outputs = np.full_like(flatten_images(d_outputs), np.nan)
    d_inputs = np.full_like(inputs, np.nan)
    with record_and_replay() as tape:
        op.record_forward(tape, weight, bias, outputs, 0.0)
        op.record_weight_gradient(tape, flatten_images(d_outputs), d_weight, ACCUMULATE)
        op.record_input_gradient(tape, weight, flatten_images(d_outputs), d_inputs)

    rectified = flatten_images(np.maximum(expected + bias[:, None, None], 0))
    np.testing.assert_allclose(outputs, rectified, atol=tolerance * rectified.max(), rtol=0)
    assert not d_weight[:, length:].any()
    # The convolution is bilinear, so each gradient is the adjoint of a convolution.
    for gradient, tangent, change in [
        ((d_weight - weight)[:, :length], direction, oracles.apply_convolution(x.astype(float), direction, layer)),
        (d_inputs, flatten_images(x_direction), oracles.apply_convolution(x_direction.astype(float), filters, layer)),
    ]:
        actual = gradient.ravel() @ tangent.ravel().astype(float)
        assert actual == pytest.approx((change * d_outputs).sum(), abs=tolerance * np.linalg.norm(change))
