"""The Jacobian of a model's outputs with respect to its inputs, in the original data units.

The outputs are the columns that `predict` writes: the probability of each class, or the mean of each target. The
Jacobian of an ensemble is that of its calibrated mixture. A Laplace posterior over the weights is ignored.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset
from nntrain.distributions.base import mix_distributions
from nntrain.distributions.discrete import Categorical
from nntrain.distributions.functions import differentiate_by_logits
from nntrain.engine.host import LANES
from nntrain.model.model import Model
from nntrain.network.gradients import InputGradients
from nntrain.network.passes import Predictor
from nntrain.rng import make_rng
from nntrain.uncertainty.laplace.linearization import iter_batches

PROJECTION_COUNT = 4
MAX_TILE_VALUES = 1 << 24  # up to this size, a batch has enough rows to fill the SIMD lanes


class Jacobian:
    """Maps a batch to a (rows, outputs, inputs) array. `output_names` and `input_names` label the last two axes.

    The inputs are the numeric features, and the one-hot features of the `categorical_columns` (default: all), which are
    ascending indices into `InputSpec.cardinalities`. `feature_indices` locates them in `Encoder.feature_names`.
    """

    def __init__(self, model: Model, categorical_columns: Sequence[int] | None = None) -> None:
        self.model = model
        self.networks = [member.build_float64_network() for member in model.members]
        spec = model.encoder.input_spec
        all_columns = range(len(spec.cardinalities))
        self.categorical_columns = list(all_columns if categorical_columns is None else categorical_columns)
        is_included = [True, *np.isin(all_columns, self.categorical_columns)]
        self.feature_indices = np.flatnonzero(np.repeat(is_included, [math.prod(spec.shape), *spec.cardinalities]))
        self.output_names = model.head.output_names
        self.input_names = [model.encoder.feature_names[index] for index in self.feature_indices.tolist()]
        self._predictors = [Predictor(network, 1) for network in self.networks]
        self._input_gradients = [InputGradients(network, self.categorical_columns) for network in self.networks]

    def __call__(self, batch: ArrayDataset) -> Array:
        return self.compute_encoded_jacobian(batch) * self.compute_encoder_derivatives(batch)[:, None]

    def iter_batches(self, dataset: Dataset) -> Iterator[ArrayDataset]:
        """Yield batches of `dataset`, with a row count that bounds the memory of their Jacobian."""
        max_logit_count = max(network.head.logit_count for network in self.networks)
        values_per_row = len(self.output_names) * max(len(self.input_names), max_logit_count)
        return iter_batches(dataset, values_per_row, min(LANES, MAX_TILE_VALUES // values_per_row))

    def compute_encoded_jacobian(self, batch: ArrayDataset) -> Array:
        """Return the Jacobian with respect to the scaled numeric features and the one-hot categories of `batch`."""
        member_logits = [predictor(batch) for predictor in self._predictors]
        jacobian = np.zeros((len(batch), len(self.output_names), len(self.input_names)))
        for member_index, input_gradients in enumerate(self._input_gradients):
            compute_outputs = partial(self._compute_outputs, member_logits, member_index)
            d_logits = differentiate_by_logits(compute_outputs, member_logits[member_index])
            for output_index in range(len(self.output_names)):
                jacobian[:, output_index] += input_gradients(batch, d_logits[:, output_index])
        return jacobian

    def compute_encoder_derivatives(self, batch: ArrayDataset) -> Array:
        """Return the (rows, inputs) derivatives d(encoded) / d(raw input) of `batch`, or 0 for a missing value."""
        encoder = self.model.encoder
        derivatives = np.ones((len(batch), len(self.input_names)))
        if not encoder.schema.shape:
            features = batch.numeric[batch.row_indices].astype(float)
            scaled_count = len(encoder.scaler.shift)
            derivatives[:, :scaled_count] = encoder.scaler.compute_derivatives(features[:, :scaled_count])
            derivatives[:, encoder.scaler.indicator_indices] *= 1 - features[:, scaled_count:]
        return derivatives

    def _compute_outputs(self, member_logits: list[Array], member_index: int, perturbed_logits: Array) -> Array:
        """Return the (rows, outputs) outputs, with `perturbed_logits` replacing `member_logits[member_index]`."""
        model = self.model
        all_logits = member_logits.copy()
        all_logits[member_index] = perturbed_logits
        distributions = [
            member.head.predict_distribution(logits, member.noise)
            for member, logits in zip(model.members, all_logits, strict=True)
        ]
        mixture = mix_distributions(distributions, model.member_weights)
        if model.calibration is not None:
            mixture = mixture.calibrate(model.calibration)
        return model.head.compute_outputs(mixture)


class SketchedJacobian(Jacobian):
    """The Jacobian of `PROJECTION_COUNT` random projections of the softmax probabilities, for many classes.

    The projections are Rademacher vectors, sampled independently for each row. The mean square over the projections is
    an unbiased estimate of the full Jacobian's mean square over the classes.
    """

    def __init__(self, model: Model, categorical_columns: Sequence[int] | None = None) -> None:
        super().__init__(model, categorical_columns)
        self.output_names = [f"projection {index}" for index in range(PROJECTION_COUNT)]
        self._rng = make_rng(0, "sketch")

    def compute_encoded_jacobian(self, batch: ArrayDataset) -> Array:
        """Backpropagate through q = softmax(log(sum_m w_m p_m) / temperature), where member m has probabilities p_m."""
        weights = self.model.member_weights
        temperature = self.model.calibration_factor
        distributions = [Categorical.from_logits(predictor(batch)) for predictor in self._predictors]
        mixture = mix_distributions(distributions, weights)
        probabilities = mixture.calibrate(temperature).compute_probabilities()
        signs = self._rng.choice([-1.0, 1.0], (PROJECTION_COUNT, *probabilities.shape))
        projections = signs / math.sqrt(probabilities.shape[1])
        projected = (probabilities * projections).sum(2, keepdims=True)
        d_log_mixture = probabilities * (projections - projected) / temperature
        jacobian = np.zeros((len(batch), PROJECTION_COUNT, len(self.input_names)))
        for distribution, weight, input_gradients in zip(distributions, weights, self._input_gradients, strict=True):
            d_log_member = d_log_mixture * np.exp(distribution.log_probabilities - mixture.log_probabilities) * weight
            d_logits = d_log_member - distribution.compute_probabilities() * d_log_member.sum(2, keepdims=True)
            for projection_index in range(PROJECTION_COUNT):
                jacobian[:, projection_index] += input_gradients(batch, d_logits[projection_index])
        return jacobian
