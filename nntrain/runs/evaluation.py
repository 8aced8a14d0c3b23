"""Evaluates the model of a run on the rows that it held out."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nntrain.data.disk_dataset import get_file_row_indices
from nntrain.dataset import Array, Dataset, iter_weighted_targets
from nntrain.errors import ConfigError
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.model.model import Model
from nntrain.runs.load import (
    DATA_FILE_HINT,
    has_out_of_fold_members,
    iter_out_of_fold_blocks,
    load_split_config,
    reload_splits,
)
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.config.data_splits import DataSplits


class HeldOutEvaluation(NamedTuple):
    split: str
    metrics: Metrics
    is_unseen: bool = False  # whether the predictions are not the final model's, but out of fold or cross-fitted


def evaluate_held_out(
    model: Model, read_options: dict[str, Any], threshold: float | None = None, by: str | None = None
) -> HeldOutEvaluation:
    """Evaluate `model` on its run's test split, or else on its validation split or its out-of-fold predictions.

    `threshold` and `by` are those of `Model.evaluate`. With either, the stored validation metrics do not apply.
    """
    stored_metrics = model.validation_metrics if threshold is None and by is None else None
    has_validation_metrics = bool(model.validation_metrics)
    model = model.with_threshold(threshold)
    if stored_metrics and not model.run and not read_options:
        return HeldOutEvaluation("validation", stored_metrics, is_unseen=True)
    data_spec = load_split_config(model).data
    no_rows_error = ConfigError(f"{model.run}: this run has no test or validation split", hint=DATA_FILE_HINT)
    if not (data_spec.test or data_spec.validation or has_validation_metrics):
        raise no_rows_error
    split = "test" if data_spec.test else "validation"
    if split == "test":
        stored_metrics = None
    elif model.spec.refit and not stored_metrics:
        raise ConfigError(
            f"{model.run}: the model was refitted on its validation rows, so --threshold and --by cannot use them",
            hint=f"{DATA_FILE_HINT}, or train with data.test",
        )
    if not stored_metrics and isinstance(path := getattr(data_spec, split), Path):
        return HeldOutEvaluation(split, model.evaluate(path, by=by, **data_spec.get_read_options() | read_options))
    if read_options:
        message = f"read options do not apply to the run's {split} split, which uses the options of the training config"
        raise ConfigError(message, ("data", next(iter(read_options))), hint=DATA_FILE_HINT)
    if stored_metrics:
        return HeldOutEvaluation(split, stored_metrics, is_unseen=True)
    splits = reload_splits(model)
    for name in ("test", "validation"):
        if dataset := splits.datasets.get(name):
            return HeldOutEvaluation(name, _score_rows(model, splits, dataset, _iter_predictions(model, dataset), by))
    if not has_validation_metrics:
        raise no_rows_error
    metrics = _score_rows(model, splits, splits.train, _iter_out_of_fold_predictions(model, splits), by)
    return HeldOutEvaluation("validation", metrics, is_unseen=True)


def _score_rows(
    model: Model,
    splits: DataSplits,
    dataset: Dataset,
    batches: Iterator[tuple[Array, HeldOutPredictions]],
    by: str | None,
) -> Metrics:
    """Return the metrics of `batches`, whose indices are into `dataset`, a split of the training file."""
    if by is None:
        accumulator = model.head.create_evaluator(threshold=model.threshold)
        for _, predictions in batches:
            accumulator.update(*predictions)
        return accumulator.compute_metrics()
    from nntrain.data.segments import read_segments
    from nntrain.model.segments import evaluate_segments

    spec = splits.spec
    rows = get_file_row_indices(dataset)
    return evaluate_segments(
        model, read_segments(model.encoder.schema, spec.train, spec.get_read_options(), by, rows), batches
    )


def _iter_predictions(model: Model, dataset: Dataset) -> Iterator[tuple[Array, HeldOutPredictions]]:
    first_row = 0
    for batch, predictions in model.iter_scored_batches(dataset.iter_chunks()):
        yield first_row + np.arange(len(batch)), predictions
        first_row += len(batch)


def _iter_out_of_fold_predictions(model: Model, splits: DataSplits) -> Iterator[tuple[Array, HeldOutPredictions]]:
    if not has_out_of_fold_members(model):
        raise ConfigError(f"{model.run}: not all members have started training", hint=DATA_FILE_HINT)
    for out_of_fold in iter_out_of_fold_blocks(model, splits):
        encoded, weights = map(
            np.concatenate, zip(*iter_weighted_targets(splits.train.take(out_of_fold.indices)), strict=True)
        )
        yield out_of_fold.indices, HeldOutPredictions(out_of_fold.distribution, encoded, weights)
