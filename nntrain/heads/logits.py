"""The structure of a head's logits: their monotonicity, their link function, and their layout in an ensemble."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nntrain.dataset import Array
from nntrain.engine.ops.elementwise import copy_array
from nntrain.layers.tile import Tile


class MonotoneLogits(NamedTuple):
    """The prediction never falls if an `increasing` logit rises, and is independent of the `free` logits.

    Monotone constraints make all other logits independent of the constrained columns.
    """

    increasing: Sequence[int]
    free: Sequence[int] = ()
    ignores_calibration: bool = False  # whether the prediction is independent of the calibration factor


class CanonicalLink(NamedTuple):
    """A loss of the form sum(log_partition(logits)) - statistics . logits, as in a generalized linear model."""

    encode_targets: Callable[[Array], Array]
    """Maps encoded targets to their (rows, logits) sufficient statistics, such as one-hot classes."""
    compute_log_partition: Callable[[Array], tuple[Array, Array]]
    """Maps logits to their (rows, 1 or logits) log partition function and its gradient, the expected statistics."""


def stack_member_logits(tile: Tile, member_logits: Sequence[Array], leading_zeros: int = 0) -> Array:
    """Record copies of `member_logits` into one buffer of shape (leading_zeros + logit_count, members)."""
    stacked = tile.allocate_buffer(leading_zeros + len(member_logits[0]), len(member_logits))
    for member, logits in enumerate(member_logits):
        tile.record(copy_array, logits[:, None], stacked[leading_zeros:, member, None])
    return stacked
