"""The transforms of Winograd's algorithm F(4x4, 3x3) between blocks of pixels and 6x6 points (Lavin and Gray, 2016).

Each `multiply_by_*` function transforms the vectors block[start + i * step, 0] in place. Kernels take images as
(channels, vectors) arrays, points as (POINT_COUNT, channels, blocks) arrays, and the pixels of square blocks as a
(blocks, side * side) table of indices.
"""

from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vectors,
    allocate_registers,
    inline,
    maximum,
    prefetch,
    splat,
)
from nntrain.engine.ops.window import PADDING_INDEX, load_tap

FILTER_SIDE = 3
OUTPUT_SIDE = 4
INPUT_SIDE = 6
POINT_COUNT = INPUT_SIDE**2


@inline
def multiply_by_b_transposed(block: Vectors, start: int, step: int) -> None:
    d0, d1, d2 = block[start, 0], block[start + step, 0], block[start + 2 * step, 0]
    d3, d4, d5 = block[start + 3 * step, 0], block[start + 4 * step, 0], block[start + 5 * step, 0]
    block[start, 0] = 4 * d0 + (d4 - 5 * d2)
    block[start + step, 0] = (d4 - 4 * d2) + (d3 - 4 * d1)
    block[start + 2 * step, 0] = (d4 - 4 * d2) - (d3 - 4 * d1)
    block[start + 3 * step, 0] = (d4 - d2) + 2 * (d3 - d1)
    block[start + 4 * step, 0] = (d4 - d2) - 2 * (d3 - d1)
    block[start + 5 * step, 0] = 4 * d1 + (d5 - 5 * d3)


@inline
def multiply_by_b(block: Vectors, start: int, step: int) -> None:
    m0, m1, m2 = block[start, 0], block[start + step, 0], block[start + 2 * step, 0]
    m3, m4, m5 = block[start + 3 * step, 0], block[start + 4 * step, 0], block[start + 5 * step, 0]
    block[start, 0] = 4 * m0
    block[start + step, 0] = 4 * (m5 - (m1 - m2)) - 2 * (m3 - m4)
    block[start + 2 * step, 0] = -5 * m0 - (4 * (m1 + m2) + (m3 + m4))
    block[start + 3 * step, 0] = (m1 - m2) + 2 * (m3 - m4) - 5 * m5
    block[start + 4 * step, 0] = m0 + (m1 + m2) + (m3 + m4)


@inline
def multiply_by_a_transposed(block: Vectors, start: int, step: int) -> None:
    m0, m1, m2 = block[start, 0], block[start + step, 0], block[start + 2 * step, 0]
    m3, m4, m5 = block[start + 3 * step, 0], block[start + 4 * step, 0], block[start + 5 * step, 0]
    block[start, 0] = m0 + (m1 + m2) + (m3 + m4)
    block[start + step, 0] = (m1 - m2) + 2 * (m3 - m4)
    block[start + 2 * step, 0] = (m1 + m2) + 4 * (m3 + m4)
    block[start + 3 * step, 0] = (m1 - m2) + 8 * (m3 - m4) + m5


@inline
def multiply_by_a(block: Vectors, start: int, step: int) -> None:
    y0, y1 = block[start, 0], block[start + step, 0]
    y2, y3 = block[start + 2 * step, 0], block[start + 3 * step, 0]
    block[start + step, 0] = (y0 + y2) + (y1 + y3)
    block[start + 2 * step, 0] = (y0 + y2) - (y1 + y3)
    block[start + 3 * step, 0] = (y0 + 4 * y2) + 2 * (y1 + 4 * y3)
    block[start + 4 * step, 0] = (y0 + 4 * y2) - 2 * (y1 + 4 * y3)
    block[start + 5 * step, 0] = y3


@inline
def multiply_by_g(block: Vectors, start: int, step: int) -> None:
    g0, g1, g2 = block[start, 0], block[start + step, 0], block[start + 2 * step, 0]
    block[start, 0] = g0 * (1 / 4)
    block[start + step, 0] = (g0 + g2 + g1) * (-1 / 6)
    block[start + 2 * step, 0] = (g0 + g2 - g1) * (-1 / 6)
    block[start + 3 * step, 0] = (g0 + 4 * g2 + 2 * g1) * (1 / 24)
    block[start + 4 * step, 0] = (g0 + 4 * g2 - 2 * g1) * (1 / 24)
    block[start + 5 * step, 0] = g2


@inline
def multiply_by_g_transposed(block: Vectors, start: int, step: int) -> None:
    m0, m1, m2 = block[start, 0], block[start + step, 0], block[start + 2 * step, 0]
    m3, m4, m5 = block[start + 3 * step, 0], block[start + 4 * step, 0], block[start + 5 * step, 0]
    block[start, 0] = (6 * m0 - 4 * (m1 + m2) + (m3 + m4)) * (1 / 24)
    block[start + step, 0] = ((m3 - m4) - 2 * (m1 - m2)) * (1 / 12)
    block[start + 2 * step, 0] = ((m3 + m4) - (m1 + m2)) * (1 / 6) + m5


def transform_blocks(transform: Constexpr, side: Constexpr, images: Vectors, indices: Scalars, points: Vectors) -> None:
    """Set points[:, channel, i] to the `transform` along both axes of the block images[channel, indices[i]]."""
    for channel in range(len(images)):
        for i in range(len(indices)):
            block = allocate_registers(points, POINT_COUNT, 1)
            for x in range(side):
                for y in range(side):
                    index = indices[i, y * side + x]
                    if x % 2 == 0:
                        prefetch(images, (channel + 1, index))
                    block[y * INPUT_SIDE + x, 0] = load_tap(images, channel, index)
                transform(block, x, INPUT_SIDE)
            for y in range(INPUT_SIDE):
                transform(block, y * INPUT_SIDE, 1)
                for x in range(INPUT_SIDE):
                    prefetch(points, (y * INPUT_SIDE + x, channel + 1, i))
                    points[y * INPUT_SIDE + x, channel, i] = block[y * INPUT_SIDE + x, 0]


def restore_blocks(
    transform: Constexpr,
    side: Constexpr,
    points: Vectors,
    indices: Scalars,
    images: Vectors,
    accumulate: Constexpr,
    bias: Scalars,
    lower_bound: float,
) -> None:
    """Compute the `transform` along both axes of points[:, channel, i], for the block images[channel, indices[i]].

    With `accumulate`, add it to the block. Otherwise set the block to max(result + bias[channel], lower_bound).
    """
    bound = splat(images, lower_bound)
    for channel in range(len(images)):
        addend = splat(images, bias[channel])
        for i in range(len(indices)):
            block = allocate_registers(points, POINT_COUNT, 1)
            for x in range(INPUT_SIDE):
                for y in range(INPUT_SIDE):
                    prefetch(points, (y * INPUT_SIDE + x, channel + 1, i))
                    block[y * INPUT_SIDE + x, 0] = points[y * INPUT_SIDE + x, channel, i]
                transform(block, x, INPUT_SIDE)
            for y in range(side):
                transform(block, y * INPUT_SIDE, 1)
                for x in range(side):
                    index = indices[i, y * side + x]
                    if x % 2 == 0:
                        prefetch(images, (channel + 1, index))
                    if index != PADDING_INDEX:
                        value = block[y * INPUT_SIDE + x, 0]
                        images[channel, index] = (
                            images[channel, index] + value if accumulate else maximum(value + addend, bound)
                        )
