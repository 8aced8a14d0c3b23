"""The gradient and the curvature of the training objective at a trained network's weights."""

import logging
from typing import TypedDict

import numpy as np

from nntrain.config.regularizer import RegularizerSpec
from nntrain.config.training import TrainingSpec
from nntrain.dataset import Array, Dataset
from nntrain.errors import DataError
from nntrain.inspection.feature_importance import subsample_dataset
from nntrain.inspection.hessian import (
    MAX_PRODUCT_COUNT,
    POINT_DESCRIPTIONS,
    Curvature,
    PointKind,
    classify_point,
    compute_exact_spectrum,
)
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.network.passes import Objective
from nntrain.stored_format import ObjectiveRecord
from nntrain.training.weight_decay import expand_per_weight
from nntrain.uncertainty.laplace.linearization import Linearization
from nntrain.uncertainty.laplace.posterior import Posterior

log = logging.getLogger("nntrain")

# Rows are subsampled to stay within these numbers of multiply-accumulate operations.
MAX_PASS_MAC_COUNT = 5 * 10**10  # for one pass over the rows
MAX_SPECTRUM_MAC_COUNT = 10**11
MIN_SAMPLE_ROWS = 16  # one tile, which costs the same for fewer rows
PREFERRED_PRODUCT_COUNT = 30  # rows are dropped before the number of Hessian-vector products falls below this
MIN_PRODUCT_COUNT = 10
ACTIVATION_MAC_COUNT = 20  # the cost of one unit, apart from its weights
GRADIENT_PASSES = 3  # the cost of one gradient, in forward passes
HESSIAN_PRODUCT_PASSES = 8  # the cost of one Hessian-vector product, in forward passes
PRODUCT_MACS_PER_WEIGHT = 2000  # the cost of its vector arithmetic


class GradientJson(TypedDict):
    rows: int
    error: float  # the mean loss
    penalty: float
    norm: float
    arrays: dict[str, float]  # the gradient norm of each parameter


class CurvatureJson(TypedDict):
    rows: int
    smallest_eigenvalue: float
    largest_eigenvalue: float
    exact: bool
    largest_learning_rate: float | None
    point: PointKind
    verdict: str


def estimate_forward_mac_count(network: Network) -> int:
    """Return the approximate multiply-accumulate count of the forward pass of `network` for one row."""
    return network.mac_count + ACTIVATION_MAC_COUNT * network.activation_count


class LossSurface:
    """The objective that trained the float64 `network`, evaluated on `dataset`.

    The class weights come from `record`, and the weight decays from `posterior` or else from `record`. A model file
    without its run directory has no `record`.
    """

    def __init__(
        self, network: Network, dataset: Dataset, posterior: Posterior | None, record: ObjectiveRecord | None
    ) -> None:
        self.network = network
        self.dataset = dataset
        training = TrainingSpec(class_weights=record["class_weights"] if record else None)
        self.loss = Loss(training.build_class_weights(network.targets, dataset)).with_normalized_weights(dataset)
        self.decays = _build_decays(network, posterior, record)
        self._hessian: Array | None = None

    def compute_hessian(self) -> Array:
        """Return the (weights, weights) Hessian, and cache it so that `summarize_curvature` is exact."""
        self._hessian = Curvature(self.network, self.dataset, self.loss, self.decays).compute_hessian()
        return self._hessian

    def compute_gauss_newton(self) -> Array:
        """Return the (weights, weights) Gauss-Newton matrix, with the weight decays added to its diagonal."""
        return Linearization(self.network, self.dataset, self.loss).compute_gauss_newton() + np.diag(self.decays)

    def summarize_gradient(self) -> GradientJson:
        network = self.network
        weights = network.get_parameter_vector()
        max_row_count = MAX_PASS_MAC_COUNT // (GRADIENT_PASSES * estimate_forward_mac_count(network))
        sample = subsample_dataset(self.dataset, max(max_row_count, MIN_SAMPLE_ROWS))
        loss, loss_gradient = Objective(network, sample, self.loss, training=False)(weights)
        gradient = loss_gradient + self.decays * weights
        norm = float(np.linalg.norm(gradient))
        if not np.isfinite(loss + norm):
            raise DataError(
                f"the loss ({loss:g}) or its gradient norm ({norm:g}) is not finite on the inspected rows",
                hint="check the inputs and targets for extreme values",
            )
        slices = network.get_parameter_slices()
        return {
            "rows": len(sample),
            "error": loss,
            "penalty": float(self.decays @ weights**2) / 2,
            "norm": norm,
            "arrays": {name: float(np.linalg.norm(gradient[indices])) for name, indices in slices.items()},
        }

    def summarize_curvature(self, gradient: GradientJson) -> CurvatureJson | None:
        """Return the extreme eigenvalues of the Hessian, and classify the weights by these and by `gradient`.

        Return None if `MIN_PRODUCT_COUNT` products on `MIN_SAMPLE_ROWS` rows would exceed `MAX_SPECTRUM_MAC_COUNT`.
        """
        if self._hessian is None:
            product_mac_count = HESSIAN_PRODUCT_PASSES * estimate_forward_mac_count(self.network)
            max_row_products = MAX_SPECTRUM_MAC_COUNT // product_mac_count  # rows x Hessian-vector products
            product_count = max(max_row_products // len(self.dataset), PREFERRED_PRODUCT_COUNT)
            product_count = min(product_count, MAX_PRODUCT_COUNT, max_row_products // MIN_SAMPLE_ROWS)
            if table := self.network.text_table:  # its size, not the forward pass, dominates the cost of a product
                affordable_count = MAX_SPECTRUM_MAC_COUNT // (PRODUCT_MACS_PER_WEIGHT * table.size)
                product_count = min(product_count, max(affordable_count, MIN_PRODUCT_COUNT))
            if product_count < MIN_PRODUCT_COUNT:
                log.info("The curvature is omitted, because it would exceed the compute budget for this network")
                return None
            sample = subsample_dataset(self.dataset, max_row_products // product_count)
            spectrum = Curvature(self.network, sample, self.loss, self.decays).compute_spectrum(product_count)
        else:
            sample = self.dataset
            spectrum = compute_exact_spectrum(self._hessian)
        point = classify_point(gradient["error"] + gradient["penalty"], gradient["norm"], spectrum)
        return {
            "rows": len(sample),
            "smallest_eigenvalue": spectrum.smallest,
            "largest_eigenvalue": spectrum.largest,
            "exact": spectrum.is_exact,
            "largest_learning_rate": spectrum.max_learning_rate,
            "point": point,
            "verdict": POINT_DESCRIPTIONS[point],
        }


def _build_decays(network: Network, posterior: Posterior | None, record: ObjectiveRecord | None) -> Array:
    """Return the (weights,) L2 coefficients of the training objective."""
    if posterior:
        return posterior.priors.apply_precisions(posterior.precisions, network)
    if not record:
        log.info("The L2 penalty is omitted, because regularizer.weight_decay is recorded only in the run directory")
    regularizer = RegularizerSpec.model_validate(record["regularizer"] if record else {})
    return expand_per_weight(network, regularizer.build(network))
