"""The matrix multiplication and transposition ops, compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.engine.buffers import ALIGNMENT, BufferPool, allocate_aligned_zeros, round_up
from nntrain.engine.host import LANES
from nntrain.engine.ops.elementwise import copy_transposed
from nntrain.engine.ops.matmul import ACCUMULATE, OVERWRITE, Matrix, record_matmul, record_matmul_transposed
from nntrain.engine.ops.sparse_matmul import is_sparse_matmul_faster, record_sparse_matmul
from nntrain.engine.tape import Tape
from tests.engine.helpers import make_random_array, parametrize_dtype, record_and_replay

sizes = st.integers(1, 29)
hypothesis_settings = settings(max_examples=40, deadline=None, derandomize=True)


def pad_columns(array):
    return np.pad(array, [(0, 0), (0, -array.shape[1] % ALIGNMENT)])


@parametrize_dtype
@hypothesis_settings
@given(
    row_count=sizes,
    inner_size=sizes,
    vector_count=st.integers(1, 11),
    transpose_a=st.booleans(),
    accumulate=st.booleans(),
)
def test_matmul_and_transposed_matmul_match_numpy(dtype, row_count, inner_size, vector_count, transpose_a, accumulate):
    if transpose_a:
        a = make_random_array((inner_size, row_count), dtype).T
    else:
        a = make_random_array((row_count, inner_size), dtype)
    b = make_random_array((inner_size, vector_count * LANES), dtype, seed=1)
    bias = make_random_array(row_count, dtype)
    mode = ACCUMULATE if accumulate else OVERWRITE

    out = make_random_array((row_count, vector_count * LANES), dtype)
    expected = a.astype(float) @ b + bias[:, None]
    if accumulate:
        expected += out
    with record_and_replay() as tape:
        record_matmul(tape, a, b, out, bias, mode)
    np.testing.assert_allclose(out, expected, atol=100 * np.finfo(dtype).eps)

    transposed_out = make_random_array((row_count, inner_size), dtype)
    expected = out.astype(float) @ b.T
    if accumulate:
        expected += transposed_out
    with record_and_replay() as tape:
        record_matmul_transposed(tape, out, Matrix.from_array(b), transposed_out, mode)
    np.testing.assert_allclose(transposed_out, expected, atol=3000 * np.finfo(dtype).eps)


@parametrize_dtype
@hypothesis_settings
@given(
    shape=st.tuples(sizes, st.integers(1, 200), st.integers(100, 400)),
    density=st.sampled_from([0, 0.1, 0.5, 1]),
    transpose_b=st.booleans(),
    accumulate=st.booleans(),
)
def test_sparse_matmul_matches_dense_product_and_propagates_nan(dtype, shape, density, transpose_b, accumulate):
    row_count, inner_size, column_count = shape
    if not is_sparse_matmul_faster(column_count, np.dtype(dtype).itemsize):
        pytest.skip("this processor has too few SIMD registers for the sparse kernel")
    if transpose_b:
        inner_size = round_up(inner_size, LANES)
        b = make_random_array((column_count, inner_size), dtype, seed=1).T
    else:
        b = pad_columns(make_random_array((inner_size, column_count), dtype, seed=1))
    nonzero_mask = np.random.default_rng(2).random((row_count, inner_size)) < density
    a = make_random_array((row_count, inner_size), dtype) * nonzero_mask
    a[-1, -1] = np.nan
    out = pad_columns(make_random_array((row_count, column_count), dtype, seed=3))
    expected = (a.astype(float) @ b)[:, :column_count]
    if accumulate:
        expected += out[:, :column_count]
    with record_and_replay() as tape:
        record_sparse_matmul(tape, pad_columns(a), b, out, ACCUMULATE if accumulate else OVERWRITE)
    np.testing.assert_allclose(out[:-1], pad_columns(expected[:-1]), atol=400 * np.finfo(dtype).eps)
    assert np.isnan(out[-1, :column_count]).all()


@hypothesis_settings
@given(row_count=st.integers(1, 50), vector_count=st.integers(1, 3))
def test_copy_transposed_zero_pads_the_output(row_count, vector_count):
    source = make_random_array((row_count, vector_count * LANES), np.float32)
    out = make_random_array((vector_count * LANES, round_up(row_count, LANES)), np.float32)
    with record_and_replay() as tape:
        tape.record(copy_transposed, source, out)
    np.testing.assert_array_equal(out, np.pad(source.T, [(0, 0), (0, -row_count % LANES)]))


@pytest.mark.parametrize("record", [record_matmul, record_sparse_matmul])
def test_matmul_rejects_mismatched_shapes_when_recording(record):
    square = allocate_aligned_zeros((LANES, LANES), np.float32)
    with pytest.raises(ValueError, match="shape mismatch"):
        record(Tape(), square[:3], square, square)


def test_matrix_rejects_out_of_bounds_offsets():
    values = allocate_aligned_zeros((LANES * LANES,), np.float32)
    with pytest.raises(ValueError, match="outside"):
        Matrix(values, np.arange(LANES), np.arange(2))


def test_buffer_pool_reuses_only_released_memory():
    rng = np.random.default_rng(0)
    pool = BufferPool()
    live_buffers = []
    addresses = set()
    for _ in range(200):
        buffer = pool.acquire((rng.integers(1, 100), 16), np.float32)
        assert not any(np.shares_memory(buffer, other) for other in live_buffers)
        addresses.add(buffer.ctypes.data)
        live_buffers.append(buffer)
        if len(live_buffers) > 3:
            pool.release(live_buffers.pop(rng.integers(4)))
    assert len(addresses) < 25
