"""The automatic defaults of the `data` block."""

import logging
from pathlib import Path

from nntrain.config.data import DataSpec
from nntrain.data.raw_dataset import RawDataset
from nntrain.io.image_directories import list_images
from nntrain.io.parquet_parts import is_parquet_directory
from nntrain.stored_format import Settings

log = logging.getLogger("nntrain")

MIN_BAGGED_ROWS = 5
MAX_VALIDATION_ROWS = 50_000
VALIDATION_FRACTION = 0.2


def resolve_data_spec(
    spec: DataSpec, raw: RawDataset, bagging: bool | None = False, robust_scaling: bool = False
) -> DataSpec:
    """Return `spec` with its omitted settings inferred from the dataset `raw`.

    If `bagging` is true, there is no validation split; None enables it for tables. `robust_scaling` applies to tables.
    """
    schema = raw.schema
    directories = spec.find_split_directories()
    split = raw.split_choice
    is_chronological = raw.split_keys.times is not None
    if is_chronological:
        bagging = False
    elif bagging is None:
        bagging = not schema.shape and len(raw) >= MIN_BAGGED_ROWS
    default_validation = directories.get("validation", 0.0 if bagging else _choose_validation_fraction(spec, len(raw)))
    choices: Settings = {
        "train": directories.get("train", spec.train),
        "task": raw.get_task_setting(spec.targets),
        "validation": default_validation if spec.validation is None else spec.validation,
        "test": _choose_test_split(directories.get("test")) if spec.test is None else spec.test,
        "ignore": [*spec.ignore, *raw.excluded_columns],
        "columns": schema.column_settings | dict(split.columns) | spec.columns,
        "split": split.method,
        "group": spec.group or split.group,
        "time": spec.time or split.time_setting,
        "group_duplicates": bool(spec.group_duplicates) or raw.originals is not None,
        "scaling": spec.scaling
        or ("asinh" if robust_scaling and (not schema.shape or schema.has_mixed_inputs) else "standard"),
    }
    is_refitted = is_chronological and needs_refit(spec, choices["validation"])
    choices["encoder_rows"] = spec.encoder_rows or ("train_and_validation" if is_refitted else "train")
    if len(schema.targets) == 1 and schema.targets[0].categories:
        choices["classes"] = list(schema.targets[0].categories)
    if raw.has_one_hot_targets:
        # Without a target name, the sigmoid output of two classes would read the columns as two labels.
        choices["target"] = schema.targets[0].name
    if not spec.shape:
        choices |= schema.image_settings
    return spec.model_copy(update=choices)


def needs_refit(user_spec: DataSpec, validation: float | Path | None) -> bool:
    """Return whether the resolved `validation` of a split by time holds out rows that `user_spec` did not ask for.

    They are the latest rows, which are the most relevant, so the model is then refitted on them.
    """
    is_configured = user_spec.time or user_spec.split
    return user_spec.validation is None or (isinstance(validation, float) and validation > 0 and not is_configured)


def _choose_validation_fraction(spec: DataSpec, row_count: int) -> float:
    test_fraction = spec.test if isinstance(spec.test, float) else 0.0
    return min(VALIDATION_FRACTION, float(f"{MAX_VALIDATION_ROWS / row_count:.1g}"), (1 - test_fraction) / 2)


def _choose_test_split(path: Path | None) -> Path | float:
    """Return the test subdirectory `path`, or 0 if `path` is None or contains unlabeled images."""
    is_image_directory = path and path.is_dir() and not is_parquet_directory(path)
    if path and is_image_directory and any(image.label is None for image in list_images(path, labeled=True)):
        log.info("%s has no subdirectory for each class, so it is not scored; `nntrain predict` can read it", path)
        return 0.0
    return path or 0.0
