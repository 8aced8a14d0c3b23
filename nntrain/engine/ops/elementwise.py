"""Kernels that fill, copy, add and transpose arrays."""

from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vectors, allocate_registers, inline, maximum, splat, transpose


def fill_zeros(out: Vectors) -> None:
    for i in range(len(out)):
        out[i] = 0


def clamp_values(values: Vectors, lower_bound: float, out: Vectors) -> None:
    """Compute out = max(values, lower_bound). With one parameter for both, LLVM would emit slow masked stores."""
    for i in range(len(values)):
        out[i] = maximum(values[i], splat(values, lower_bound))


def add_scaled(x: Vectors, y: Vectors, factor: float, out: Vectors) -> None:
    """Compute out = x + factor * y for one-dimensional arrays."""
    for i in range(len(out)):
        out[i] = x[i] + factor * y[i]


def multiply_arrays(x: Vectors, y: Vectors, out: Vectors) -> None:
    """Compute out = x * y for one-dimensional arrays."""
    for i in range(len(out)):
        out[i] = x[i] * y[i]


def copy_array(source: Vectors, out: Vectors) -> None:
    """Copy `source` to `out`. Both are three-dimensional views."""
    for i in range(len(out)):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                out[i, j, k] = source[i, j, k]


def sum_partials(partials: Scalars, out: Scalars) -> None:
    """Compute out[j] = sum_i partials[i, j] in a deterministic order."""
    for j in range(len(out)):
        out[j] = 0
    for i in range(len(partials)):
        for j in range(len(out)):
            out[j] += partials[i, j]


@inline
def load_transposed_block(source: Vectors, first_row: int, vector_index: int, block: Vectors) -> None:
    """Load the transpose of up to LANES rows of one vector of `source` into the zeroed registers `block`."""
    if first_row + LANES <= len(source):
        for lane in range(LANES):
            block[lane, 0] = source[first_row + lane, vector_index]
    else:
        for lane in range(LANES):
            if first_row + lane < len(source):
                block[lane, 0] = source[first_row + lane, vector_index]
    transpose(block)


def copy_transposed(source: Vectors, out: Vectors) -> None:
    """Set out[n, i] = source[i, n], and pad the last vector of each row of `out` with zeros."""
    for i in range(0, len(source), LANES):
        for n in range(source.shape[1]):
            block = allocate_registers(out, LANES, 1)
            load_transposed_block(source, i, n, block)
            if (n + 1) * LANES <= len(out):
                for lane in range(LANES):
                    out[n * LANES + lane, i // LANES] = block[lane, 0]
            else:
                for lane in range(LANES):
                    if n * LANES + lane < len(out):
                        out[n * LANES + lane, i // LANES] = block[lane, 0]
