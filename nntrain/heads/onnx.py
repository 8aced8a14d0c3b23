"""The values that heads exchange with the ONNX exporter. They are all float64."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from nntrain.export.graph import Value

type OnnxOutputs = dict[str, tuple[Value, Sequence[int]]]
"""The outputs of a graph by name, each with the shape of one row."""


class OnnxComponents(NamedTuple):
    """The K components of a mixture, for N rows."""

    log_weights: Value  # (N, K, 1)
    centers: Value  # (N, K, ...) means in encoded units, or logits of classes or labels
    stds: Value  # (N, K, targets) in encoded units; classification heads ignore it
    logit_offsets: Value | None = None  # (N, classes or labels), which are added after the temperature

    @classmethod
    def from_single(cls, centers: Value, stds: Value | None = None) -> Self:
        """Build a single-component mixture from (N, ...) `centers` and, for regression, broadcastable `stds`."""
        centers = centers.unsqueeze(1)
        stds = centers if stds is None else centers * 0 + stds.unsqueeze(1)
        return cls(centers.gather([0], 2) * 0, centers, stds)

    def average_components(self, values: Value, keep_axis: bool = False) -> Value:
        """Build the weighted mean of (N, K, ...) `values` over the components."""
        return (self.log_weights.apply_operator("Exp") * values).reduce_sum(1, keep_axis)


def build_softplus(x: Value) -> Value:
    """Build log(1 + e^x) with full relative precision. Few runtimes implement the Softplus operator in float64."""
    small = (0 - x.apply_operator("Abs")).apply_operator("Exp")
    log1p = (small + 1).apply_operator("Log").masked_fill(small.apply_predicate("Less", 1e-8), small)
    return x.apply_operator("Max", 0) + log1p
