"""Compares runs: the settings in which they differ, and their metrics."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from nntrain.config.data import SPLIT_KEYS
from nntrain.config.yaml_io import read_yaml
from nntrain.errors import DataError
from nntrain.runs.load import ESTIMATED_METRICS_NOTE, load_run
from nntrain.runs.run_directory import RunDirectory
from nntrain.stored_format import Metrics, RunRecord, RunStatus, Settings

log = logging.getLogger("nntrain")

type HeldOutSplit = Literal["validation", "test", "cv"]

HELD_OUT_SPLITS: tuple[HeldOutSplit, ...] = ("validation", "test", "cv")


class RunSummary(TypedDict):
    """An item of `runs` in the output of `compare --json`."""

    run: str
    status: RunStatus | None
    parameters: int | None
    epochs: int | None
    best_epoch: int | None
    estimated: bool  # see `ModelState.estimated`
    train: Metrics | None
    validation: Metrics | None
    test: Metrics | None
    cv: Metrics | None
    cv_standard_error: Metrics | None
    settings: Settings  # only the differing settings, by dotted key


class Comparison(TypedDict):
    """The output of `compare --json`."""

    runs: list[RunSummary]
    differing: list[str]
    same_rows: bool


class _LoadedRun(NamedTuple):
    summary: RunSummary
    settings: Settings
    record: RunRecord


def compare_runs(paths: Sequence[Path]) -> Comparison:
    """Compare the runs at `paths`, and log a warning if their held-out metrics are not comparable."""
    runs = [_load_cross_validation(path) if RunDirectory(path).kind == "cv" else _load_fit(path) for path in paths]
    summaries = [run.summary for run in runs]
    differences = dict(_iter_differences([run.settings for run in runs]))
    for index, summary in enumerate(summaries):
        summary["settings"] = {key: values[index] for key, values in differences.items()}
    mismatched_splits = [split for split in HELD_OUT_SPLITS if _has_different_rows(runs, split)]
    if mismatched_splits:
        log.warning(
            "the runs' %s metrics are on different rows, so a difference may be sampling noise",
            " and ".join(mismatched_splits),
        )
    return {"runs": summaries, "differing": list(differences), "same_rows": not mismatched_splits}


def _make_empty_summary(path: Path) -> RunSummary:
    return {
        "run": str(path),
        "status": None,
        "parameters": None,
        "epochs": None,
        "best_epoch": None,
        "estimated": False,
        "train": None,
        "validation": None,
        "test": None,
        "cv": None,
        "cv_standard_error": None,
        "settings": {},
    }


def _load_cross_validation(path: Path) -> _LoadedRun:
    directory = RunDirectory(path)
    try:
        metrics = json.loads(directory.metrics.read_bytes())
    except OSError, ValueError:
        raise DataError(
            f"{path}: this cross-validation has no readable {directory.metrics.name}",
            hint="run `nntrain cv` to completion",
        ) from None
    summary = _make_empty_summary(path)
    summary["cv"] = metrics["mean"]
    summary["cv_standard_error"] = metrics["standard_error"]
    return _load_settings_and_record(summary, directory)


def _load_fit(path: Path) -> _LoadedRun:
    """Load `path`: a run, a sweep's best run, or a model file, whose only settings are `seed` and `model`."""
    model = load_run(path)
    summary = _make_empty_summary(path)
    summary["parameters"] = model.parameter_count
    summary["epochs"] = model.metrics.get("epochs")
    summary["best_epoch"] = model.metrics.get("best_epoch")
    summary["train"] = model.metrics.get("train")
    summary["validation"] = model.metrics.get("validation", model.validation_metrics)
    summary["test"] = model.metrics.get("test")
    summary["estimated"] = model.has_estimated_metrics
    if model.has_estimated_metrics:
        log.warning("%s: %s", path, ESTIMATED_METRICS_NOTE)
    if model.run is None:
        settings = {"seed": model.seed, "model": model.spec.model_dump(mode="json", exclude_none=True)}
        return _LoadedRun(summary, settings, {})
    return _load_settings_and_record(summary, RunDirectory(model.run))


def _load_settings_and_record(summary: RunSummary, directory: RunDirectory) -> _LoadedRun:
    record = directory.read_record()
    if "split" in record:
        record["split"]["data"] = directory.migrate_settings({"data": record["split"]["data"]})["data"]
    summary["status"] = record.get("status")
    return _LoadedRun(summary, directory.migrate_settings(read_yaml(directory.config).value), record)


def _iter_differences(values: Sequence[Any], key: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each innermost dotted key at which `values` differ, with its values. A missing layer is one difference."""
    if all(value == values[0] for value in values):
        return
    if all(isinstance(value, dict) for value in values):
        for name in dict.fromkeys(name for value in values for name in value):
            yield from _iter_differences([value.get(name) for value in values], f"{key}.{name}" if key else name)
    elif all(isinstance(value, list) and all(isinstance(item, dict) for item in value) for value in values):
        for index in range(max(map(len, values))):
            items = [value[index] if index < len(value) else None for value in values]
            yield from _iter_differences(items, f"{key}.{index}")
    else:
        yield key, values


def _has_different_rows(runs: Sequence[_LoadedRun], split: HeldOutSplit) -> bool:
    fingerprints = {
        (_make_split_fingerprint(run.record, split), metrics["rows"])
        for run in runs
        if (metrics := run.summary[split]) and "split" in run.record
    }
    return len(fingerprints) > 1


def _make_split_fingerprint(record: RunRecord, split: HeldOutSplit) -> str:
    """Identify the rows of `split`: a file by its hash, and a fraction by the training file and the split settings."""
    hashes = record["hashes"]
    if hashes.get(split):
        return hashes[split]
    data_settings = record["split"]["data"]
    row_settings = [data_settings.get(key) for key in ("target", "weights", *SPLIT_KEYS)]
    for key in ("validation", "test") if split == "validation" else ("test",):
        is_file = isinstance(data_settings.get(key), str)
        row_settings.append(None if is_file else data_settings.get(key))
    return repr((hashes["train"], record["split"]["seed"], record["split"].get("folds"), row_settings))
