"""`Head`, the interface through which training, prediction, metrics and export use a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.distributions.base import Distribution, mix_distributions
from nntrain.distributions.functions import differentiate_by_logits
from nntrain.errors import ConfigError
from nntrain.heads.calibration import CalibrationMethod, HeldOutPredictions, fit_likelihood_factor
from nntrain.heads.columns import ColumnOptions, Columns, RowColumnBuilder
from nntrain.heads.logits import CanonicalLink, MonotoneLogits, stack_member_logits
from nntrain.heads.targets import Targets
from nntrain.layers.tile import Tile
from nntrain.metrics.base import TARGETS, MetricAccumulator
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value
    from nntrain.heads.laplace import LaplaceSupport
    from nntrain.heads.onnx import OnnxComponents, OnnxOutputs
    from nntrain.heads.report import ReportSupport
    from nntrain.metrics.error_measures import ErrorMeasure


class Head[T: Targets, D: Distribution](ABC):
    """Interprets the `logit_count` outputs of the last dense layer as a distribution over `targets`.

    A new head extends `RegressionHead` or `ClassificationHead`, which implement all but `record_loss`,
    `predict_distribution` and `build_onnx_components`. Code outside this package and the config calls these methods,
    and never tests the type of a head, of its targets or of its distribution.
    """

    title: str
    """The display name of the head in the layer summary."""
    metric_names: tuple[str, ...]
    """The metrics that `eval` reports, in order."""
    logged_metrics: tuple[str, ...]
    """The validation metrics that are logged after every epoch."""
    primary_metric: str
    """The metric that ranks the trials of a sweep, and on which the model is compared with the baseline."""
    monitored_metric: ClassVar[str] = "loss"
    """The validation metric that early stopping monitors by default."""
    baseline_description: ClassVar[str]
    """The constant baseline's prediction as display text, such as "the mean" in "always predicting the mean"."""
    baseline_hint: ClassVar[str | None] = None
    """The hint of the warning that `primary_metric` is no better than the baseline's. None selects the default hint."""
    onnx_output_names: tuple[str, ...]
    """The output names of the exported ONNX graph, which are reserved and cannot be input names."""
    is_probabilistic: ClassVar[bool] = True
    """True if the distribution contains probabilities, and False if it contains only class scores."""
    needs_noise = False
    """Whether the logits are only means, so that the noise standard deviation is estimated from residuals."""
    robust_noise = True
    """Whether residuals that would dominate the noise estimate or the calibration are excluded from them."""
    uses_temperature = False
    """Whether calibration is temperature scaling, whose factor is valid only for the weights it was fitted to."""
    supports_linear_path: ClassVar[bool] = False
    """Whether the first logits are the encoded targets' locations, to which `model.linear_path` can add a line."""
    max_residual: float | None = None
    """The encoded residual above which a row is not trained on. None if the head does not support such a limit."""
    ensemble_gain = 1.0
    """The factor on the exponent that extrapolates the calibration from two members to a whole ensemble. It exceeds 1
    for members with learned scales, whose errors average out more slowly than those of their means."""
    calibrates_duplicates = False
    """Whether calibration allows for new rows that duplicate a training row. It requires a continuous CDF."""
    constant_logits: Sequence[int] = ()
    """The logits that do not depend on the inputs. Each is its entry of the output layer's bias."""
    exposure_logits: Sequence[int] = ()
    """The logits to which the network adds the logarithm of `data.exposure`."""
    positive_index = 1
    """The index of the class of each binary target to which precision, recall and the decision threshold refer."""

    def __init__(self, targets: T, logit_count: int) -> None:
        self.targets = targets
        self.logit_count = logit_count

    @cached_property
    def target_heads(self) -> Sequence[Head]:
        """A head for each target, which scores and displays the marginal distribution of that target."""
        return [self._select_target(targets) for targets in self.targets.by_target]

    def _select_target(self, targets: Any) -> Head:
        head = copy(self)
        head.targets = targets
        return head

    @property
    def independent_heads(self) -> Sequence[Head]:
        """The heads that have their own logits and calibration factor: this head, unless it is a `CompositeHead`."""
        return [self]

    # Training

    @abstractmethod
    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        """Record kernels that write each example's loss into `losses`, and its gradient into `d_logits`."""

    @property
    def canonical_link(self) -> CanonicalLink | None:
        """The form of the loss, if least squares on its statistics is a good fit of an output layer up to a scale."""
        return None

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        """Adapt the initial `weight` and `bias` of the last layer to the training `dataset`, in place."""
        return

    def diagnose_logits(self, compute_logits: Callable[[], Array]) -> str | None:
        """Return a warning about the trained network, or None. `compute_logits` returns logits of training rows."""
        return None

    def get_monotone_logits(self) -> MonotoneLogits | None:
        """Return how the logits determine the prediction, or None if the head does not support `model.monotone`."""
        return None

    # Prediction

    @abstractmethod
    def predict_distribution(self, logits: Array, noise: Array | None = None) -> D:
        """Return the predictive distribution for the (rows, logit_count) `logits`.

        If `needs_noise` is set, `noise` is the standard deviation of each target, in encoded units.
        """

    def compute_means(self, logits: Array) -> Array:
        """Return the (rows, targets) means for `logits`, in encoded units. Implemented only if `needs_noise`."""
        raise NotImplementedError

    def decode_noise(self, noise: Array) -> Array:
        """Convert the (targets,) `noise` to the original target units. Implemented only if `needs_noise`."""
        raise NotImplementedError

    def can_share_ensemble_pass(self, other: Head) -> bool:
        """Return whether `other` has the same logit layout and semantics, so that one forward pass can mix both."""
        return type(other) is type(self) and other.logit_count == self.logit_count

    def record_ensemble(self, tile: Tile, member_logits: Sequence[Array], weights: Array) -> Array:
        """Record the reduction of `member_logits` on `tile`, and return the buffer that `mix_ensemble` reads."""
        return stack_member_logits(tile, member_logits)

    def mix_ensemble(self, values: Array, noises: Sequence[Array | None], weights: Array) -> D:
        """Return the mixture distribution for the output `values` of `record_ensemble` and the member `weights`."""
        row_count = len(values)
        logits = values.reshape((row_count * len(weights), self.logit_count), order="F")
        stacked = self.predict_distribution(logits)
        members = [stacked.take(slice(start, start + row_count)) for start in range(0, len(logits), row_count)]
        return mix_distributions(members, weights)

    def build_columns(self, distribution: D, options: ColumnOptions, first_row: int = 0) -> Columns:
        """Return the (rows,) columns of `predict` for `distribution`, which starts at the file index `first_row`."""
        self.check_column_options(options)
        samples = distribution.sample(options.sample_count, options.seed, first_row) if options.sample_count else None
        return self.merge_target_columns(self.build_target_columns(distribution, options, samples))

    def record_row_columns(
        self, tile: Tile, values: Array, noises: Sequence[Array | None], calibration: float | Array | None
    ) -> RowColumnBuilder | None:
        """Return a faster equivalent of `mix_ensemble`, calibration and `build_columns` for one row, or None.

        `values` is the result of `record_ensemble` on `tile`.
        """
        return None

    def merge_target_columns(self, by_target: Sequence[Columns]) -> Columns:
        """Merge the columns of each target. With several targets, their names are prefixed with the target's."""
        if len(by_target) == 1:
            return by_target[0]
        return {
            f"{target}_{name}": values
            for target, columns in zip(self.targets.names, by_target, strict=True)
            for name, values in columns.items()
        }

    def check_column_options(self, options: ColumnOptions) -> None:
        """Raise ConfigError if this head cannot write the columns that `options` request."""
        if options.sample_count < 0:
            raise ConfigError(
                f"--samples: {options.sample_count} is negative", hint="pass the number of samples per row"
            )
        for level in options.quantiles:
            if not 0 < level < 1:
                raise ConfigError(
                    f"--quantiles: {level:g} is not between 0 and 1", hint="pass 0.05 for the 5% quantile"
                )

    @abstractmethod
    def build_target_columns(self, distribution: D, options: ColumnOptions, samples: Array | None) -> list[Columns]:
        """Return the columns of each target of `distribution`. `samples` has shape (rows, sample_count, targets)."""

    # Metrics and calibration

    @property
    def scalar_metric_names(self) -> list[str]:
        """The metrics that can be logged after each epoch, monitored, or used to rank trials."""
        names = [name for name in self.metric_names if name not in ("rows", "confusion")]
        if len(self.targets.names) > 1:
            for target, head in zip(self.targets.names, self.target_heads, strict=True):
                names += [f"{target}.{name}" for name in head.scalar_metric_names]
        return names

    @property
    def density_dimension(self) -> int:
        """The number of continuous targets, over which `nll` is a log density. It is 0 for classification."""
        return 0

    def compute_losses(self, distribution: D, encoded: Array) -> Array:
        """Return the (rows,) losses of `distribution` for the `encoded` targets, as defined by `record_loss`."""
        return -distribution.compute_log_density(encoded)

    @abstractmethod
    def create_accumulator(self, names: Iterable[str], threshold: float | None = None) -> MetricAccumulator:
        """Return an accumulator for the metrics `names`, with an optional decision `threshold`.

        It need not support missing targets, or the metrics of one of several targets: `create_evaluator` adds those.
        """

    def create_evaluator(self, names: Iterable[str] | None = None, threshold: float | None = None) -> MetricAccumulator:
        """Return an accumulator for any rows and any metric `names`, by default all that `eval` reports."""
        if len(self.targets.names) == 1:
            return self.create_accumulator(names or self.metric_names, threshold)
        from nntrain.metrics.targetwise import TargetwiseMetrics

        names = names or (*self.metric_names, TARGETS)
        return TargetwiseMetrics(names, self.compute_losses, self.target_heads, threshold)

    def compute_metrics(self, predictions: HeldOutPredictions, threshold: float | None = None) -> Metrics:
        """Return all metrics in `metric_names` for the in-memory `predictions`, with the decision `threshold`."""
        accumulator = self.create_evaluator(threshold=threshold)
        accumulator.update(predictions.distribution, predictions.encoded, predictions.weights)
        return accumulator.compute_metrics()

    def diagnose_metrics(self, metrics: Metrics, rows_text: str) -> str | None:
        """Return a warning if `metrics` are misleading, and otherwise None. `rows_text` describes their rows."""
        return None

    @abstractmethod
    def compute_baseline_metrics(self, train: Dataset, scored: Dataset) -> Metrics:
        """Return the metrics on `scored` of the constant baseline distribution that is fitted to `train`."""

    @abstractmethod
    def choose_error_measure(self, baseline: Metrics, has_best_error: bool) -> ErrorMeasure:
        """Return the error measure of the bias-variance diagnosis, given the `baseline` metrics.

        `has_best_error` is whether `diagnosis.best_error` is set.
        """

    def split_predictions(self, predictions: HeldOutPredictions) -> list[HeldOutPredictions]:
        """Return the part of `predictions` for each of `independent_heads`, on the rows that have its target."""
        return [predictions]

    def fit_calibration(self, predictions: HeldOutPredictions, method: CalibrationMethod) -> float:
        """Return the factor for `Distribution.calibrate`, fitted to the held-out `predictions` with `method`."""
        return fit_likelihood_factor(predictions)

    # Inspection

    @property
    @abstractmethod
    def output_names(self) -> list[str]:
        """The names of the columns of `compute_outputs`."""

    @property
    def output_scales(self) -> Array:
        """The (outputs,) or (1,) divisors that make changes in the outputs comparable."""
        return np.ones(1)

    @property
    def class_labels(self) -> tuple[str, ...]:
        """The class labels if the outputs are probabilities of mutually exclusive classes, and otherwise ()."""
        return ()

    @property
    def positive_classes(self) -> dict[str, str]:
        """The label of the positive class of each binary target, by target name."""
        pairs = zip(self.targets.names, self.target_heads, strict=True)
        return {name: head.class_labels[head.positive_index] for name, head in pairs if len(head.class_labels) == 2}

    @abstractmethod
    def compute_outputs(self, distribution: D) -> Array:
        """Return the (rows, outputs) means or probabilities of `distribution`, for Jacobians and feature importance."""

    @property
    def laplace(self) -> LaplaceSupport | None:
        """The head's `LaplaceSupport`, or None if it does not support `weight_decay: evidence`."""
        return None

    def iter_curvature_roots(self, logits: Array, encoded: Array) -> Iterator[Array]:
        """Yield (rows, logit_count) arrays d_k such that sum_k d_k d_k^T is the Hessian of each row's loss.

        This default is the empirical Fisher matrix, which has the same expectation.
        """
        yield differentiate_by_logits(partial(self.compute_log_likelihoods, encoded=encoded), logits)

    def get_curvature_weight(self, root_index: int) -> float:
        """Return the weight in the training loss of the term `root_index` of `iter_curvature_roots`."""
        return 1.0

    def compute_log_likelihoods(self, logits: Array, encoded: Array, noise: Array | None = None) -> Array:
        """Return the (rows,) log-likelihoods of the `encoded` targets, in the original target units."""
        return self.predict_distribution(logits, noise).compute_log_likelihood(encoded)

    # Report

    @property
    @abstractmethod
    def report(self) -> ReportSupport[Any]:
        """The views that the HTML report shows for this head, and the text that describes its predictions."""

    # ONNX

    @abstractmethod
    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        """Build the ONNX equivalent of `predict_distribution`, from float64 (N, logit_count) `logits`."""

    @abstractmethod
    def build_onnx_outputs(self, mixed: OnnxComponents, calibration: Value, threshold: float | None) -> OnnxOutputs:
        """Build the graph outputs from the `mixed` components of all members, with (N or 1, 1, 1) `calibration`."""

    @property
    def onnx_metadata(self) -> dict[str, Any]:
        """The JSON values that an exported file stores as metadata."""
        return {"targets": self.targets.names}
