"""A branchless Fisher-Yates shuffle that gives the permutation of NumPy's `Generator.shuffle` in less time."""

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import Scalars
from nntrain.engine.tape import call_kernel

MIN_KERNEL_LENGTH = 4096  # for a shorter array, calling the kernel costs more time than it saves
MAX_RAW_DRAWS = 1 << 14  # per kernel call, so that the draws stay in cache


def swap_backwards(values: Scalars, position: int, mask: int, draws: Scalars) -> int:
    """Swap values[position], for each position down to 1, with a random element up to it. Return the next position.

    An index is a draw masked to the bit length of `position`, and is rejected if it exceeds `position`.
    """
    for i in range(len(draws)):
        if position <= mask >> 1:
            if position == 0:
                break
            mask >>= 1
        index = draws[i] & mask
        is_accepted = index <= position
        index = min(index, position)
        value = values[index]
        values[index] = values[position]
        values[position] = value
        position -= is_accepted
    return position


def shuffle_in_place(values: Array, rng: np.random.Generator) -> None:
    """Permute the one-dimensional `values` as `rng.shuffle` would. `rng` must be new, and must not be used again."""
    if len(values) < MIN_KERNEL_LENGTH:
        rng.shuffle(values)
        return
    position = len(values) - 1
    while position:
        draws = rng.bit_generator.random_raw(min(position + 1, MAX_RAW_DRAWS)).view(np.uint32)
        position = call_kernel(swap_backwards, values, position, (1 << position.bit_length()) - 1, draws)
