"""The head interface that the Laplace approximation requires (Bishop, sections 5.7.1 and 5.7.3)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.dataset import Array
from nntrain.heads.classification import ClassificationHead

if TYPE_CHECKING:
    from nntrain.export.graph import Value


class LaplaceSupport(ABC):
    """A mixin for heads that can predict from logits with a Gaussian posterior."""

    logit_count: int

    @property
    def laplace(self) -> LaplaceSupport:
        return self

    def iter_variance_directions(self, logits: Array) -> Iterator[Array]:
        """Yield the (rows, logit_count) directions d for which prediction requires the variance of sum(d * logits)."""
        for unit in np.eye(self.logit_count):
            yield np.broadcast_to(unit, logits.shape)

    def iter_onnx_variance_directions(self, logits: Value) -> Iterator[Value]:
        """Build the ONNX equivalent of `iter_variance_directions` for `logits`."""
        for unit in np.eye(self.logit_count):
            yield logits * 0 + unit

    @abstractmethod
    def add_logit_variance(self, logits: Any, noise: Any, variances: Any) -> tuple[Any, Any]:
        """Return `logits` and `noise`, adjusted for the (rows, directions) posterior `variances` of the logits.

        The arguments are all arrays or all ONNX values, so only arithmetic operators may be applied to them.
        """

    def set_target_weights(self, weights: Array) -> None:
        """Set each target's loss weight to its relative noise precision in `weights`. A no-op without `needs_noise`."""
        return

    def iter_true_log_odds(self, logits: Array, encoded: Array) -> Iterator[tuple[Array, Array]]:
        """Yield, per categorical target, the (rows,) log odds of the class in `encoded` and their logit gradient."""
        yield from ()


class LaplaceClassificationHead(LaplaceSupport, ClassificationHead):
    def add_logit_variance(self, logits: Any, noise: Any, variances: Any) -> tuple[Any, Any]:
        return moderate_log_odds(logits, variances), noise


def moderate_log_odds(log_odds: Any, variances: Any) -> Any:
    """Return MacKay's approximation of the log odds of the mean sigmoid, for Gaussian `log_odds` with `variances`."""
    return log_odds / (1 + np.pi / 8 * variances) ** 0.5
