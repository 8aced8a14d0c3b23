"""Loads the report data of one run. Any field can be missing, if the data has moved or training did not finish."""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.loading import load_document
from nntrain.data.disk_dataset import get_file_row_indices, load_into_memory
from nntrain.dataset import Array, ArrayDataset, Dataset
from nntrain.distributions.base import Distribution
from nntrain.errors import NntrainError
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.model.model import Model
from nntrain.report.markup import format_count
from nntrain.rng import sample_indices
from nntrain.runs.history import read_history
from nntrain.runs.load import OutOfFold, load_run, predict_out_of_fold, reload_splits
from nntrain.runs.results import SPLIT_NAMES, compute_baselines, get_run_class_warning, get_threshold_warning
from nntrain.runs.run_directory import RunDirectory
from nntrain.stored_format import Metrics, RunRecord

log = logging.getLogger("nntrain")

MIN_SAMPLE_ROWS = 200
MAX_SAMPLE_ROWS = 20_000
MAX_SAMPLE_LOGITS = 1 << 22  # rows x logits of all members
MAX_SAMPLE_INPUTS = 1 << 24  # rows x inputs
MAX_SAMPLE_MACS = 1 << 36  # multiply-adds of all members
MIN_CURVE_POSITIVES = 1000  # with fewer in the sample, the precision-recall curve uses a larger one
MAX_CURVE_ROWS = 1_000_000
CURVE_BUDGET_FACTOR = 4
ROW_NOUNS = {"train": "training row", "validation": "validation row", "test": "test row"}


@dataclass
class SplitSample:
    """A seeded sample of bounded size from the `split_row_count` rows of `split`, with the model's predictions.

    With `out_of_fold`, the "validation" split consists of training rows, predicted by the members that held them out.
    """

    model: Model
    split: str
    split_row_count: int
    dataset: ArrayDataset
    file_row_indices: Array
    out_of_fold: OutOfFold | None = None
    image_names: Array | None = None  # by row index in the file

    @cached_property
    def distribution(self) -> Distribution:
        if self.out_of_fold is None:
            return self.model.predict_distribution(self.dataset)
        return self.out_of_fold.distribution

    @cached_property
    def encoded_targets(self) -> Array:
        assert self.dataset.targets is not None
        return self.dataset.targets[self.dataset.row_indices]

    @cached_property
    def true_values(self) -> Array:
        """The (rows, targets) targets in the original units, or as class indices."""
        return self.model.targets.decode(self.encoded_targets)

    @property
    def weights(self) -> Array:
        dataset = self.dataset
        return np.ones(len(dataset)) if dataset.weights is None else dataset.weights[dataset.row_indices]

    def compute_metrics(self) -> Metrics:
        predictions = HeldOutPredictions(self.distribution, self.encoded_targets, self.weights)
        return self.model.head.compute_metrics(predictions, self.model.threshold)

    def subsample_rows(self, max_row_count: int) -> ArrayDataset:
        return self.dataset.take(sample_indices(len(self.dataset), max_row_count))

    def describe_rows(self, max_row_count: int = MAX_SAMPLE_ROWS) -> str:
        """Return a phrase such as "25 of 40 validation rows", for a view of at most `max_row_count` rows."""
        shown_count = min(max_row_count, len(self.dataset))
        noun = ROW_NOUNS[self.split if self.out_of_fold is None else "train"]
        all_rows = format_count(self.split_row_count, noun)
        return f"{shown_count:,} of {all_rows}" if shown_count < self.split_row_count else all_rows

    def describe_predictions(self) -> str:
        """Return `describe_rows`, with a suffix if `out_of_fold` is set."""
        if self.out_of_fold is None:
            return self.describe_rows()
        return f"{self.describe_rows()}, each predicted by the members that held it out"

    @property
    def optimistic_bias_note(self) -> str:
        """The caption suffix if `out_of_fold.is_optimistic`, or else an empty string."""
        if self.out_of_fold is None or not self.out_of_fold.is_optimistic:
            return ""
        return (
            " The plots are optimistically biased, because the members selected their best epochs on these rows."
            " The metrics are corrected for that."
        )


@dataclass
class ReportData:
    """The contents of one run.

    `evaluation_sample` has the rows for the plots of predictions. They are validation rows if there are any, because
    the plots inform hyperparameter tuning, which must not depend on test rows.
    """

    path: Path
    model: Model | None = None
    record: RunRecord = field(default_factory=RunRecord)
    config: Config | None = None
    history: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)  # with the keys of metrics.json
    train_sample: SplitSample | None = None
    evaluation_sample: SplitSample | None = None
    threshold_sample: SplitSample | None = None  # more rows of the same split, if the positive class is rare
    notices: list[str] = field(default_factory=list)

    @property
    def has_out_of_fold_metrics(self) -> bool:
        """Whether the validation metrics are out of fold. With a validation split, folds serve only early stopping."""
        has_validation_split = "split" in self.record and self.record["split"]["data"].get("validation")
        return bool(self.model and self.model.spec.bagging and not has_validation_split)

    def describe_scored_rows(self, split: str, row_count: int | None = None) -> str:
        """Return a phrase for the rows, or `row_count` of them, on which the metrics of `split` were computed."""
        row_count = row_count or self.metrics[split]["rows"]
        if split == "validation" and self.has_out_of_fold_metrics:
            return f"{format_count(row_count, 'row')}, out of fold"
        return format_count(row_count, ROW_NOUNS[split])

    def add_error_notice(self, consequence: str, error: NntrainError) -> None:
        """Add `consequence` and the cause of `error` to `notices`, and log them. `error.hint` is omitted."""
        message = f"{consequence}: {error.format_cause()}"
        self.notices.append(f"{message}.")
        log.warning("%s", message)


def load_report_data(run: Path) -> ReportData:
    """Load `run`: a run directory, a model file, or a config, which selects its latest run."""
    directory = RunDirectory(run)
    if directory.is_run() and not directory.model.exists():
        data = ReportData(run)
        _load_run_files(data)
        return data
    model = load_run(run)
    data = ReportData(model.run or run, model, metrics=dict(model.metrics))
    if model.run:
        _load_run_files(data)
    try:
        _load_samples(data, model, reload_splits(model))
    except NntrainError as error:
        data.add_error_notice("The figures that require the data are omitted", error)
    if warning := get_threshold_warning(model) or get_run_class_warning(model):
        data.notices.append(f"Warning: {warning}.")
    return data


def _load_run_files(data: ReportData) -> None:
    directory = RunDirectory(data.path)
    data.record = directory.read_record()
    if (status := data.record.get("status")) != "finished":
        contents = "its best model so far" if data.model else "no model"
        notice = f"The status of this run is {status}, and it holds {contents}"
        message = data.record.get("message") if status in ("diverged", "failed") else None
        data.notices.append(f"{notice}: {message}." if message else f"{notice}.")
    try:
        data.history = read_history(directory.history)
    except NntrainError as error:
        data.add_error_notice("The learning curves are omitted", error)
    try:
        document = load_document(directory.config)
        document.values = directory.migrate_settings(document.values)
        data.config = document.validate(Config)
    except NntrainError as error:
        data.add_error_notice("The diagnosis is omitted", error)


def _load_samples(data: ReportData, model: Model, splits: DataSplits) -> None:
    """Set the samples of `data`, and compute its metrics from them if the run has stored none."""
    samples = {
        split: _load_sample(model, splits, split, _choose_sample_indices(model, dataset))
        for split, dataset in splits.datasets.items()
    }
    if model.spec.refit:  # the model was also trained on its validation rows
        samples.pop("validation", None)
    elif not splits.validation and (
        sample := _load_out_of_fold_sample(data, model, splits, _choose_sample_indices(model, splits.train))
    ):
        samples["validation"] = sample
    data.train_sample = samples["train"]
    data.evaluation_sample = samples.get("validation") or samples.get("test") or samples["train"]
    data.threshold_sample = _load_threshold_sample(data, splits, data.evaluation_sample)
    if not data.metrics.get("train"):
        split_metrics = {split: sample.compute_metrics() for split, sample in samples.items()}
        data.metrics = dict.fromkeys(SPLIT_NAMES) | split_metrics | compute_baselines(model, splits)
        if "validation" not in samples:  # a stopped run may lack the members of some folds
            data.metrics.pop("validation_baseline", None)


def _load_out_of_fold_sample(data: ReportData, model: Model, splits: DataSplits, indices: Array) -> SplitSample | None:
    out_of_fold = predict_out_of_fold(model, splits, indices)
    if out_of_fold is None:
        return None
    sample = _load_sample(model, splits, "train", out_of_fold.indices)
    row_count = (data.metrics.get("validation") or {}).get("rows", len(splits.train))
    return replace(sample, split="validation", split_row_count=row_count, out_of_fold=out_of_fold)


def _load_threshold_sample(data: ReportData, splits: DataSplits, sample: SplitSample) -> SplitSample | None:
    """Return a larger sample of the split of `sample`, if that omits rows and has few positives of a binary target."""
    model = sample.model
    if len(model.head.class_labels) != 2 or len(sample.dataset) >= sample.split_row_count:
        return None
    if np.count_nonzero(sample.encoded_targets == model.head.positive_index) >= MIN_CURVE_POSITIVES:
        return None
    dataset = splits.train if sample.out_of_fold else splits.datasets[sample.split]
    indices = _choose_sample_indices(model, dataset, MAX_CURVE_ROWS, CURVE_BUDGET_FACTOR)
    if sample.out_of_fold:
        return _load_out_of_fold_sample(data, model, splits, indices)
    return _load_sample(model, splits, sample.split, indices)


def _load_sample(model: Model, splits: DataSplits, split: str, indices: Array) -> SplitSample:
    dataset = splits.datasets[split]
    rows = load_into_memory(dataset.take(indices))
    return SplitSample(
        model, split, len(dataset), rows, get_file_row_indices(dataset)[indices], None, splits.image_names.get(split)
    )


def _choose_sample_indices(
    model: Model, dataset: Dataset, max_row_count: int | None = None, budget_factor: int = 1
) -> Array:
    max_rows_in_budget = budget_factor * min(
        MAX_SAMPLE_LOGITS // model.logit_count,
        MAX_SAMPLE_INPUTS // max(math.prod(model.encoder.input_spec.shape), 1),
        MAX_SAMPLE_MACS // sum(member.network.mac_count for member in model.members),
    )
    return sample_indices(len(dataset), min(max_row_count or MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, max_rows_in_budget)))
