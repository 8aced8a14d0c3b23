"""Loads the model of a run and its held-out splits."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.distributions.base import Distribution
from nntrain.errors import ConfigError, DataError
from nntrain.io.archive import load_archive
from nntrain.model.loading import load_model
from nntrain.model.model import Model
from nntrain.runs.run_directory import RunDirectory, find_model
from nntrain.stored_format import RunRecord

if TYPE_CHECKING:
    from nntrain.config.config import Config
    from nntrain.config.data_splits import DataSplits
    from nntrain.model.out_of_fold import HeldOutFold

log = logging.getLogger("nntrain")
MAX_BLOCK_LOGITS = 1 << 22  # rows x logits of all members, in one block of out-of-fold predictions
DATA_FILE_HINT = "pass a data file to evaluate"


ESTIMATED_METRICS_NOTE = (
    "the stored validation errors were extrapolated to the whole ensemble, and may be optimistically biased; "
    "`fit --resume` replaces them with measured ones"
)


def load_run(run: Path) -> Model:
    """Load the model of `run`: a run directory, a model file, or a config file, which resolves to its latest run."""
    path = find_model(run)
    model = load_model(path)
    directory = RunDirectory(path.parent)
    if path == directory.model and (record := directory.read_record()):
        model.run = directory.path
        with suppress(OSError, ValueError):
            model.metrics = json.loads(directory.metrics.read_bytes())
        if (status := record.get("status")) != "finished":
            log.warning("%s has not finished (its status is %s), so this is its best model so far", model.run, status)
    return model


def reload_splits(model: Model) -> DataSplits:
    """Reload the splits of `model`. Raise DataError if the file changed, as training rows could leak into them."""
    from nntrain.config.data_splits import load_splits

    config = load_split_config(model)
    train = config.data.train
    if str(train) == "-":
        raise ConfigError(
            f"{model.run}: data.train was in-memory data or a pipe, and cannot be read again", hint=DATA_FILE_HINT
        )
    if not train.exists():
        raise DataError(
            f"{train}, on which {model.run} was trained, does not exist", hint=f"restore it, or {DATA_FILE_HINT}"
        )
    splits = load_splits(config, source_encoder=model.encoder)
    if splits.hashes["train"] != _read_record(model)["hashes"]["train"]:
        raise DataError(
            f"{train} has changed since {model.run} was trained, so its split cannot be reproduced", hint=DATA_FILE_HINT
        )
    return replace(splits, validation=None) if model.spec.refit else splits


class OutOfFold(NamedTuple):
    distribution: Distribution
    indices: Array  # into the training rows
    is_optimistic: bool  # whether it may score better than `Model.validation_metrics`, whose logits are unavailable
    factor: float | Array  # with which `distribution` is calibrated


def has_out_of_fold_members(model: Model) -> bool:
    """Return whether `model` is bagged, and has all its members with the weights that held out their folds."""
    spec = model.spec
    candidate_count = len({member.candidate for member in model.members})
    return bool(spec.folds) and not spec.refit and len(model.members) == candidate_count * spec.ensemble


def iter_out_of_fold_blocks(model: Model, splits: DataSplits, folds: Sequence[HeldOutFold] = ()) -> Iterator[OutOfFold]:
    """Yield `predict_out_of_fold` for all held-out rows of `splits.train`, in order and in blocks of bounded size."""
    from nntrain.data.splits import assign_bagging_folds

    assert model.spec.folds
    rows = np.flatnonzero(assign_bagging_folds(splits.split_keys, model.spec.folds, model.seed) < model.spec.ensemble)
    block_count = min(ceil_div(len(rows) * model.logit_count, MAX_BLOCK_LOGITS), len(rows))
    sample = predict_out_of_fold(model, splits, rows[::block_count], folds)
    assert sample is not None
    if block_count == 1:
        yield sample
        return
    for indices in np.array_split(rows, block_count):
        block = predict_out_of_fold(model, splits, indices, folds, sample.factor)
        assert block is not None
        yield block


def predict_out_of_fold(
    model: Model,
    splits: DataSplits,
    indices: Array | None = None,
    folds: Sequence[HeldOutFold] = (),
    factor: float | Array | None = None,
) -> OutOfFold | None:
    """Return out-of-fold predictions for `splits.train`, or its rows at `indices`, or None without bagging.

    By default, `folds` have the logits in the checkpoint, and the calibration `factor` is fitted to these rows.
    """
    from nntrain.model.calibration import fit_factor
    from nntrain.model.out_of_fold import OutOfFoldPredictions
    from nntrain.model.validation_logits import MAX_ROWS

    if not has_out_of_fold_members(model):
        return None
    is_optimistic = False
    if not folds:
        is_small = len(splits.train) <= MAX_ROWS
        fold_logits = _load_fold_logits(model) if is_small else []
        is_optimistic = is_small and not fold_logits
        folds = build_member_folds(model, splits, fold_logits)
    if indices is not None:
        folds = [fold.select_rows(indices) for fold in folds]
    predictions = OutOfFoldPredictions(model, splits.train, folds)
    if factor is None:
        factor = fit_factor(model, predictions.mix_calibration_sample())
    mixed = predictions.mix_members().calibrate(factor)
    return OutOfFold(mixed.distribution, predictions.indices, is_optimistic, factor)


def build_member_folds(model: Model, splits: DataSplits, fold_logits: Sequence[Array | None]) -> list[HeldOutFold]:
    """Return the folds of the members of the bagged `model`. `fold_logits` is empty, or has each member's."""
    from nntrain.data.splits import make_bagging_folds
    from nntrain.model.out_of_fold import build_model_folds

    assert model.spec.folds
    fold_indices = make_bagging_folds(splits.split_keys, model.spec.ensemble, model.spec.folds, model.seed)
    return build_model_folds(model, fold_indices, fold_logits)


def _load_fold_logits(model: Model) -> list[Array | None]:
    """Return the fold logits from the checkpoint of `model.run`, or [] if the run is unfinished or has none.

    They are not stored in model.h5, which is distributable and therefore contains no per-row data.
    """
    if model.run and _read_record(model).get("status") == "finished":
        with suppress(DataError):
            return load_archive(RunDirectory(model.run).checkpoint, "checkpoint")["fold_logits"]
    return []


def _read_record(model: Model) -> RunRecord:
    record: RunRecord = RunDirectory(model.run).read_record() if model.run else {}
    if "split" not in record:
        raise ConfigError(
            "the model was loaded without its run directory, whose run.json records data.train", hint=DATA_FILE_HINT
        )
    return record


def load_split_config(model: Model) -> Config:
    """Return the split config of `model` from run.json, because config.yaml may have been edited since the run."""
    from nntrain.config.config import Config
    from nntrain.config.document import ConfigDocument

    settings = {**_read_record(model)["split"], "model": model.spec, "training": {"dtype": model.encoder.dtype}}
    settings = RunDirectory(Path(model.run or "")).migrate_settings(settings)
    return ConfigDocument(settings, {(): f"{model.run}/run.json"}).validate(Config)
