"""Mixture density heads: the network predicts the weight and the parameters of each component.

The logits are laid out by component: the logit of its weight, a mean (or log odds) for each target, and then the
logarithms of its standard deviations. With weights pi = softmax(a) and densities p, E = -log sum_k pi_k p_k.

A missing target is NaN. The targets are independent within a component, so omitting its factor marginalizes it out.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.distributions.discrete import BernoulliMixture, DiscreteDistribution
from nntrain.distributions.functions import log_softmax, to_column_major
from nntrain.distributions.gaussian import GaussianMixture
from nntrain.distributions.normal import LOG_SQRT_TWO_PI
from nntrain.engine.language import Vectors, exp, is_number, log, maximum, sigmoid, softplus, splat, where
from nntrain.heads.base import Head
from nntrain.heads.classification import ClassificationHead
from nntrain.heads.columns import Columns
from nntrain.heads.kmeans import cluster_targets
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.onnx import OnnxComponents
from nntrain.heads.regression import RegressionHead
from nntrain.heads.targets import CategoricalTargets, NumericTargets
from nntrain.layers.tile import Tile
from nntrain.metrics.error_measures import ErrorMeasure, Nll
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value
    from nntrain.heads.report import ClassificationReportSupport, MultimodalReportSupport

INITIAL_WEIGHT_SCALE = 0.1  # of the last layer, so that its biases determine the initial components
MAX_COLLAPSED_WEIGHT = 0.01
MAX_LOG_STD = 80.0  # about where the kernels' exp saturates in float32


def compute_gaussian_losses(
    logits: Vectors, targets: Vectors, min_std: float, component_losses: Vectors, d_logits: Vectors
) -> None:
    """Compute -log p_k and its gradient, with sigma = min_std + e^a for each target or shared by all targets."""
    target_count = len(targets)
    std_count = logits.shape[1] - 1 - target_count
    targets_per_std = target_count // std_count
    for k in range(len(logits)):
        for n in range(logits.shape[2]):
            loss = splat(logits, 0)
            for target in range(target_count):
                loss += where(is_number(targets[target, n]), splat(logits, LOG_SQRT_TWO_PI), 0)
            for std_index in range(std_count):
                excess = exp(logits[k, 1 + target_count + std_index, n])
                inverse_std = 1 / (min_std + excess)
                squares = observed_count = splat(logits, 0)
                for target in range(std_index * targets_per_std, (std_index + 1) * targets_per_std):
                    is_observed = is_number(targets[target, n])
                    deviation = where(is_observed, (logits[k, 1 + target, n] - targets[target, n]) * inverse_std, 0)
                    d_logits[k, 1 + target, n] = deviation * inverse_std
                    squares += deviation * deviation
                    observed_count = where(is_observed, observed_count + 1, observed_count)
                d_logits[k, 1 + target_count + std_index, n] = (observed_count - squares) * (excess * inverse_std)
                loss += 0.5 * squares + observed_count * log(min_std + excess)
            component_losses[k, n] = loss


def compute_bernoulli_losses(logits: Vectors, targets: Vectors, component_losses: Vectors, d_logits: Vectors) -> None:
    """Compute the binary cross-entropy of each component and its gradient."""
    for k in range(len(logits)):
        for n in range(logits.shape[2]):
            loss = splat(logits, 0)
            for target in range(len(targets)):
                logit = logits[k, 1 + target, n]
                label = targets[target, n]
                loss += where(is_number(label), softplus(logit) - label * logit, 0)
                d_logits[k, 1 + target, n] = where(is_number(label), sigmoid(logit) - label, 0)
            component_losses[k, n] = loss


def apply_responsibilities(logits: Vectors, component_losses: Vectors, losses: Vectors, d_logits: Vectors) -> None:
    """Compute E and dE/da = pi - responsibility, and multiply each component's gradient by its responsibility.

    `component_losses` is overwritten.
    """
    for n in range(len(losses)):
        max_prior = logits[0, 0, n]
        max_joint = logits[0, 0, n] - component_losses[0, n]
        for k in range(1, len(logits)):
            max_prior = maximum(max_prior, logits[k, 0, n])
            max_joint = maximum(max_joint, logits[k, 0, n] - component_losses[k, n])
        prior_sum = joint_sum = splat(logits, 0)
        for k in range(len(logits)):
            d_logits[k, 0, n] = exp(logits[k, 0, n] - max_prior)
            component_losses[k, n] = exp(logits[k, 0, n] - component_losses[k, n] - max_joint)
            prior_sum = prior_sum + d_logits[k, 0, n]
            joint_sum = joint_sum + component_losses[k, n]
        losses[n] = max_prior - max_joint + log(prior_sum / joint_sum)
        inverse_prior_sum = 1 / prior_sum
        inverse_joint_sum = 1 / joint_sum
        for k in range(len(logits)):
            responsibility = component_losses[k, n] * inverse_joint_sum
            d_logits[k, 0, n] = d_logits[k, 0, n] * inverse_prior_sum - responsibility
            for unit in range(1, logits.shape[1]):
                d_logits[k, unit, n] *= responsibility


class ComponentLogits(NamedTuple):
    log_weights: Array  # (rows, components)
    centers: Array  # (rows, components, targets) means or log odds
    log_excess_stds: Array  # (rows, components, 0 or 1 or targets) log(sigma - min_std)


class MixtureHead(Head):
    """The base class of mixture density heads. `layout` is the shape (components, logits per component) of a row."""

    layout: tuple[int, int]

    @abstractmethod
    def record_component_losses(
        self, tile: Tile, logits: Array, targets: Array, component_losses: Array, d_logits: Array
    ) -> None:
        """Record -log p_k into `component_losses`, and its gradient into `d_logits`, except for the weight logits."""

    @abstractmethod
    def compute_initial_logits(self, centers: Array, stds: Array) -> Array:
        """Return each component's initial logits except its weight logit, from cluster `centers` and target `stds`."""

    def get_monotone_logits(self) -> MonotoneLogits | None:
        """Return None, because a shift of weight between components can move the mean in either direction."""
        return None

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        logits = logits.reshape(*self.layout, -1)
        d_logits = d_logits.reshape(*self.layout, -1)
        component_losses = tile.allocate_buffer(self.layout[0])
        self.record_component_losses(tile, logits, targets, component_losses, d_logits)
        tile.record(apply_responsibilities, logits, component_losses, losses, d_logits)

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        """Initialize `bias` from k-means clusters of the targets in `dataset`, to break the symmetry of components."""
        weight *= INITIAL_WEIGHT_SCALE
        bias.reshape(self.layout)[:, 1:] = self.compute_initial_logits(*cluster_targets(dataset, self.layout[0]))

    def split_logits(self, logits: Array) -> ComponentLogits:
        by_component = to_column_major(logits.reshape(len(logits), *self.layout))
        centers, log_excess_stds = np.split(by_component[:, :, 1:], [len(self.targets.names)], axis=2)
        return ComponentLogits(log_softmax(by_component[:, :, 0]), centers, log_excess_stds)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        by_component = logits.reshape_rows(*self.layout)
        centers = by_component.gather(1 + np.arange(len(self.targets.names)), 2)
        return OnnxComponents(by_component.gather([0], 2).apply_operator("LogSoftmax", axis=1), centers, centers)


class GaussianMixtureHead(MixtureHead, RegressionHead[GaussianMixture]):
    """A Gaussian mixture head. `min_std`, in encoded units, prevents variance collapse, where the loss is unbounded."""

    primary_metric = "nll"  # the mean is not representative of a multimodal target

    def __init__(self, targets: NumericTargets, component_count: int, isotropic: bool, min_std: float) -> None:
        target_count = len(targets.names)
        self.layout = component_count, 1 + target_count + (1 if isotropic else target_count)
        super().__init__(targets, component_count * self.layout[1])
        self.title = f"mixture of {component_count} output"
        self.isotropic = isotropic
        self.min_std = min_std

    def record_component_losses(
        self, tile: Tile, logits: Array, targets: Array, component_losses: Array, d_logits: Array
    ) -> None:
        tile.record(compute_gaussian_losses, logits, targets, self.min_std, component_losses, d_logits)

    def compute_initial_logits(self, centers: Array, stds: Array) -> Array:
        stds = np.maximum(stds.mean(keepdims=True) if self.isotropic else stds, self.min_std)
        return np.hstack([centers, np.tile(np.log(stds / np.sqrt(len(centers))), (len(centers), 1))])

    def diagnose_logits(self, compute_logits: Callable[[], Array]) -> str | None:
        """Return a warning if components with std < 2 * `min_std` have a total weight >= `MAX_COLLAPSED_WEIGHT`."""
        log_weights, _, log_excess_stds = self.split_logits(compute_logits())
        collapsed_weight = (np.exp(log_weights) * (log_excess_stds.min(2) < np.log(self.min_std))).sum(1).mean()
        if collapsed_weight < MAX_COLLAPSED_WEIGHT:
            return None
        return (
            f"components with {collapsed_weight:.0%} of the mixture weight have collapsed to model.output.min_std, "
            f"which is {self.min_std:g} of the target's standard deviation, so nll depends on that setting. Many equal "
            "targets, an extreme outlier or overfitting can cause this: check the target, use fewer components, "
            "or change model.output.min_std"
        )

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> GaussianMixture:
        log_weights, means, log_excess_stds = self.split_logits(logits)
        stds = self.min_std + np.exp(np.minimum(log_excess_stds, MAX_LOG_STD))
        return GaussianMixture(log_weights, self.targets, means, np.broadcast_to(stds, means.shape))

    def get_monotone_logits(self) -> MonotoneLogits | None:
        """Return the means of a single component. The mean of a log-normal also rises with its standard deviation."""
        if self.layout[0] > 1:
            return None
        means = range(1, 1 + len(self.targets.names))
        if self.targets.log:
            return MonotoneLogits(means)
        return MonotoneLogits(means, range(means.stop, self.logit_count), ignores_calibration=True)

    def can_share_ensemble_pass(self, other: Head) -> bool:
        return isinstance(other, GaussianMixtureHead) and (other.layout, other.min_std) == (self.layout, self.min_std)

    def build_extra_columns(self, distribution: GaussianMixture) -> Columns:
        return {"mode": distribution.compute_mode()}

    def choose_error_measure(self, baseline: Metrics, has_best_error: bool) -> ErrorMeasure:
        return Nll(len(self.targets.names))

    @property
    def report(self) -> MultimodalReportSupport:
        from nntrain.heads.report import MultimodalReportSupport

        return MultimodalReportSupport(self)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        components = super().build_onnx_components(logits, noise)
        target_count = len(self.targets.names)
        std_offsets = np.zeros(target_count, int) if self.isotropic else np.arange(target_count)
        log_excess_stds = logits.reshape_rows(*self.layout).gather(1 + target_count + std_offsets, 2)
        stds = log_excess_stds.apply_operator("Min", MAX_LOG_STD).apply_operator("Exp") + self.min_std
        return OnnxComponents(components.log_weights, components.centers, stds)


class BernoulliMixtureHead(MixtureHead, ClassificationHead):
    """A Bernoulli mixture head. The labels are independent within a component, but can be correlated in the mixture."""

    def __init__(self, targets: CategoricalTargets, component_count: int) -> None:
        self.layout = component_count, 1 + len(targets.names)
        super().__init__(targets, component_count * self.layout[1])
        self.title = f"mixture of {component_count} output"
        if self.is_multi_label:
            self.primary_metric = "nll"

    def record_component_losses(
        self, tile: Tile, logits: Array, targets: Array, component_losses: Array, d_logits: Array
    ) -> None:
        tile.record(compute_bernoulli_losses, logits, targets, component_losses, d_logits)

    def compute_initial_logits(self, centers: Array, stds: Array) -> Array:
        probabilities = 0.15 + 0.7 * centers
        return np.log(probabilities / (1 - probabilities))

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> DiscreteDistribution:
        log_weights, log_odds, _ = self.split_logits(logits)
        mixture = BernoulliMixture(log_weights, log_odds)
        return mixture if self.is_multi_label else mixture.get_marginals()[0]

    @property
    def report(self) -> ClassificationReportSupport:
        from nntrain.heads.report import LabelMixtureReportSupport

        return LabelMixtureReportSupport(self) if self.is_multi_label else super().report

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        return self._complete_binary_logits(super().build_onnx_components(logits, noise), len(self.targets.names))
