"""The spec of the `diagnosis` block."""

from nntrain.config.base import Spec
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.metrics.error_measures import ErrorRate, Rmse


class DiagnosisSpec(Spec):
    best_error: float | None = None
    """An estimate of the irreducible (Bayes) error, such as human-level or measurement error: the error rate for
    classes, the rmse for numeric targets, the nll for a mixture density. It separates bias from noise."""

    def check_best_error(self, head: Head) -> None:
        """Raise ConfigError if `best_error` is outside the range of the error measure of `head`."""
        if self.best_error is None:
            return
        key = ("diagnosis", "best_error")
        measure = head.choose_error_measure({"accuracy": None}, has_best_error=True)
        if isinstance(measure, ErrorRate) and not 0 <= self.best_error < 1:
            raise ConfigError(f"expected an error rate from 0 to 1, such as 0.05 for 5%, not {self.best_error:g}", key)
        if isinstance(measure, Rmse) and self.best_error < 0:
            raise ConfigError(
                f"an rmse must be non-negative, not {self.best_error:g}", key, hint="specify it in the target's units"
            )
