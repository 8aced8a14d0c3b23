"""The validation metrics that are logged after each epoch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, iter_weighted_targets
from nntrain.metrics.base import split_metric_name
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.network.passes import Predictor
from nntrain.uncertainty.residual_noise import estimate_held_out_noise, iter_residuals

WEIGHTED_LOSS = "weighted_loss"  # with class weights, the loss that training minimizes
NOISE_DEPENDENT_METRICS = frozenset({"nll", "crps", "coverage_90"})
MAX_BATCH_LOGITS = 1 << 20


class Validator:
    """Computes only the head's `logged_metrics` and `extra_metrics` on `dataset`, to limit the per-epoch overhead."""

    def __init__(
        self, network: Network, dataset: Dataset, loss: Loss, extra_metrics: Iterable[str], threads: int
    ) -> None:
        self.head = network.head
        self.dataset = dataset
        self.loss = loss
        self.metric_names = list(dict.fromkeys([*self.head.logged_metrics, *extra_metrics]))
        self.has_class_weights = loss.class_weights is not None
        logged_names = [*self.metric_names, WEIGHTED_LOSS] if self.has_class_weights else self.metric_names
        self.columns = [f"validation_{name}" for name in logged_names]
        self._predictor = Predictor(network, threads)
        targets, base_names = zip(*map(split_metric_name, self.metric_names), strict=True)
        self._needs_noise = self.head.needs_noise and not NOISE_DEPENDENT_METRICS.isdisjoint(base_names)
        is_by_target = any(targets) or (len(network.targets.names) > 1 and _has_missing_targets(dataset))
        self._create_accumulator = self.head.create_evaluator if is_by_target else self.head.create_accumulator

    def __call__(self) -> dict[str, float | None]:
        return self._score_batches((batch, self._predictor(batch)) for batch in self._iter_batches())

    def score_logits(self, logits: Array, row_mask: Array) -> dict[str, float | None]:
        """Return the metrics of the rows in `row_mask`, given the (rows, logit_count) `logits` of all rows."""

        def iter_batches(selected_logits: Array) -> Iterator[tuple[ArrayDataset, Array]]:
            for chunk in self.dataset.take(np.flatnonzero(row_mask)).iter_chunks():
                chunk_logits, selected_logits = np.split(selected_logits, [len(chunk)])
                yield chunk, chunk_logits

        return self._score_batches(iter_batches(logits[row_mask]))

    def compute_loss(self) -> float | None:
        """Return the mean loss at the current weights, with the sample and class weights of training."""
        return self()[f"validation_{WEIGHTED_LOSS if self.has_class_weights else 'loss'}"]

    def predict_all_logits(self) -> Array:
        """Return the (rows, logit_count) logits of the validation rows at the current weights."""
        return np.concatenate([self._predictor(chunk) for chunk in self.dataset.iter_chunks()])

    def _score_batches(self, batches: Iterable[tuple[ArrayDataset, Array]]) -> dict[str, float | None]:
        """Return the values of `columns` for the (batch, logits) pairs in `batches`."""
        noise = self._estimate_noise()
        metrics = self._create_accumulator(self.metric_names)
        weighted_loss = self.head.create_accumulator(["loss"]) if self.has_class_weights else None
        with np.errstate(all="ignore"):
            for batch, logits in batches:
                assert batch.targets is not None
                distribution = self.head.predict_distribution(logits, noise)
                encoded = batch.targets[batch.row_indices]
                metrics.update(
                    distribution, encoded, None if batch.weights is None else batch.weights[batch.row_indices]
                )
                if weighted_loss and (weights := self.loss.get_sample_weights(batch)) is not None:
                    weighted_loss.update(distribution, encoded, weights[batch.row_indices])
        values = list(metrics.compute_metrics().values())
        if weighted_loss:
            values.append(weighted_loss.compute_metrics()["loss"])
        return dict(zip(self.columns, values, strict=True))

    def _iter_batches(self) -> Iterator[ArrayDataset]:
        batch_size = max(MAX_BATCH_LOGITS // self.head.logit_count, 1)
        for chunk in self.dataset.iter_chunks():
            if len(chunk) <= batch_size:
                yield chunk
                continue
            for start in range(0, len(chunk), batch_size):
                yield replace(chunk, row_indices=chunk.row_indices[start : start + batch_size])

    def _estimate_noise(self) -> Array | None:
        if not self._needs_noise:
            return None
        return estimate_held_out_noise(
            iter_residuals(
                lambda chunk: self.head.compute_means(self._predictor(chunk)), self.dataset, self.head.robust_noise
            )
        )


def _has_missing_targets(dataset: Dataset) -> bool:
    return any(np.isnan(encoded).any() for encoded, _ in iter_weighted_targets(dataset))
