"""Loads, splits and encodes the data that a config specifies."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from nntrain.config.config import Config
from nntrain.config.data import DataSpec
from nntrain.config.defaults.data import resolve_data_spec
from nntrain.config.heads import TweedieSpec
from nntrain.data.duplicates import count_shared_rows
from nntrain.data.encoding import encode_dataset, fit_encoder
from nntrain.data.inference_data import read_dataset
from nntrain.data.raw_dataset import RawDataset
from nntrain.data.splits import SplitKeys, make_split_masks
from nntrain.data.training_data import load_raw_dataset
from nntrain.dataset import Array, Dataset
from nntrain.errors import DataError
from nntrain.heads.targets import ByTarget, CategoricalTargets, TargetScaling, expand_by_target
from nntrain.io.read_options import ColumnRoles, ReadOptions, SizeChooser, Support, TargetRole
from nntrain.io.table import find_by_name
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.drift.summary import summarize_inputs
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.encoder_transfer import transfer_encoder
from nntrain.stored_format import DataHashes, InputSummary

log = logging.getLogger("nntrain")

MIN_BIASING_FRACTION = 0.01  # fewer rows that a held-out file shares with the training rows are only a note


@dataclass(frozen=True, eq=False)
class DataSplits:
    """The encoded splits. `spec` is the resolved `data` block, and `split_keys` index the training rows."""

    encoder: Encoder
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    spec: DataSpec
    hashes: DataHashes
    column_summaries: list[ColumnSummary]
    split_keys: SplitKeys
    description: str  # how the rows were split, and why
    parsed_targets: Array  # of every row of the training file, which decoding would not restore exactly
    image_names: dict[str, Array | None] = field(default_factory=dict)  # of each split, by row index in its file

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The non-empty splits, by name."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: dataset for name, dataset in splits.items() if dataset}

    @cached_property
    def train_summary(self) -> InputSummary:
        """The histograms of the training inputs, which every interim model and sweep trial shares."""
        return summarize_inputs(self.encoder, [self.train], self.spec.time_columns)

    @cached_property
    def refit_summary(self) -> InputSummary:
        """The histograms of the inputs that `model.refit` trains on."""
        return summarize_inputs(self.encoder, list(filter(None, (self.train, self.validation))), self.spec.time_columns)


class SplitOptions(NamedTuple):
    """The settings outside the `data` block that affect the splits. Trials with equal options share their splits."""

    seed: int = 0
    dtype: str = "float32"
    task_hint: ByTarget[str | None] = None
    target_scaling: ByTarget[TargetScaling] = "standardize"
    bagging: bool | None = False  # None: only for a table
    robust_scaling: bool = False  # the default for a table
    target_support: ByTarget[Support | None] = None
    has_second_class_threshold: bool = False  # whether model.threshold is a probability or a metric name

    @classmethod
    def from_config(cls, config: Config) -> Self:
        outputs = config.model.outputs or {}
        specs = [find_by_name(outputs, name) or config.model.output for name in config.data.targets or outputs or [""]]
        hints = [spec.task_hint if spec else None for spec in specs]
        default_scaling: TargetScaling = "none" if config.data.exposure else "standardize"  # see config/exposure.py
        if config.data.exposure and specs == [None]:  # the selected head has a log link; this has the widest support
            specs = [TweedieSpec(type="tweedie")]
            hints = [TweedieSpec.task_hint]
        return cls(
            config.seed,
            config.training.dtype,
            _merge_equal(hints),
            _merge_equal([spec.target_scaling if spec else default_scaling for spec in specs]),
            config.requested_bagging,
            robust_scaling=config.model.layers is None and not config.regularizer.uses_evidence,
            target_support=_merge_equal([spec.target_support if spec else None for spec in specs]),
            has_second_class_threshold=isinstance(config.model.threshold, float | str),
        )


def _merge_equal[T](values: Sequence[T]) -> ByTarget[T]:
    return values[0] if all(value == values[0] for value in values) else tuple(values)


def load_splits(config: Config, source: Any = None, source_encoder: Encoder | None = None) -> DataSplits:
    """Read, split and encode `config.data.train`, or the in-memory `source` that replaces it.

    The inputs and targets that are in `source_encoder` reuse its scaling and categories.
    """
    raw = load_config_rows(config, source)
    return split_dataset(config.data, SplitOptions.from_config(config), raw, source_encoder, in_place=source is None)


def load_config_rows(config: Config, source: Any = None) -> RawDataset:
    """Read `config.data.train`, or the in-memory `source` that replaces it, as the model of `config` requires."""
    options = SplitOptions.from_config(config)
    choose_size = partial(_choose_photo_size, config)
    raw = load_training_rows(config.data, options.task_hint, source, options.target_support, choose_size)
    if config.data.exposure:
        from nntrain.config.exposure import infer_target_supports

        return infer_target_supports(raw, options.target_scaling)
    return raw


def _choose_photo_size(config: Config, height: int, width: int, image_count: int) -> tuple[int, int] | None:
    from nntrain.config.defaults.backbone import choose_photo_size

    return choose_photo_size(config, height, width, image_count)


def load_training_rows(
    spec: DataSpec,
    task_hint: ByTarget[str | None] = None,
    source: Any = None,
    target_support: ByTarget[Support | None] = None,
    choose_large_size: SizeChooser | None = None,
) -> RawDataset:
    """Read `spec.train`, or the in-memory `source` (array, dict of columns or data frame), and infer column types."""
    options = ReadOptions(
        **spec.get_read_options(),
        size=spec.size,
        choose_large_size=choose_large_size,
        channels=spec.channels,
        sentinel_dates=spec.sentinel_dates,
        sentinel_numbers=spec.sentinel_numbers,
        detect_codes=spec.detect_codes,
        merge_labels=spec.merge_labels,
    )
    hints = expand_by_target(task_hint, len(spec.targets) or 1)
    names = spec.targets or [""] * len(hints)
    supports = expand_by_target(target_support, len(names))
    target_roles = [
        TargetRole(spec.get_task(name), hint, spec.get_classes(name), support)
        for name, hint, support in zip(names, hints, supports, strict=True)
    ]
    is_shared = all(role == target_roles[0] for role in target_roles)
    shared = target_roles[0] if is_shared else TargetRole()
    roles = ColumnRoles(
        spec.targets,
        shared.task,
        shared.task_hint,
        classes=shared.classes,
        target_roles=() if is_shared else target_roles,
        inputs=spec.inputs,
        ignore=spec.ignore,
        columns=spec.columns,
        weights=spec.weights,
        group=spec.group,
        time=spec.time_columns,
        split=spec.split,
        group_duplicates=spec.group_duplicates,
        shape=spec.shape,
        drop_index=spec.drop_index,
        detect_text=spec.detect_text,
        exposure=spec.exposure,
        target_support=shared.target_support,
    )
    if source is None:
        source = spec.find_split_directories().get("train", spec.train)
    return load_raw_dataset(source, options, roles)


def split_dataset(
    spec: DataSpec,
    options: SplitOptions,
    raw: RawDataset,
    source_encoder: Encoder | None = None,
    in_place: bool = False,
) -> DataSplits:
    """Split and encode `raw`, fitting the encoder to the training rows. If `in_place`, `raw` may be overwritten."""
    positive_class = None
    if spec.positive_class is not None or len(raw.schema.targets[0].categories) == 2:
        from nntrain.config.defaults.positive_class import choose_positive_class

        source_targets = source_encoder.targets if source_encoder else None
        positive_class = choose_positive_class(spec, raw, options.has_second_class_threshold, source_targets)
    spec = resolve_data_spec(spec, raw, options.bagging, options.robust_scaling)
    spec = spec.model_copy(update={"positive_class": positive_class})
    validation_fraction, test_fraction = (_get_fraction(split) for split in (spec.validation, spec.test))
    train_mask, *held_out_masks = make_split_masks(raw.split_keys, validation_fraction, test_fraction, options.seed)
    raw_train = raw.take(train_mask)
    if raw_train.weights is not None and not raw_train.weights[raw_train.row_mask].any():
        raise DataError(
            f"{raw.origin}: every training row has the weight 0",
            hint=f"correct the data.weights column {spec.weights!r}",
        )
    if spec.exposure:
        from nntrain.config.exposure import standardize_signed_targets

        scaling = _merge_equal(standardize_signed_targets(raw.schema, options.target_scaling))
        options = options._replace(target_scaling=scaling)
    is_log = spec.target_transform == "log"
    encoder_rows = raw_train if spec.encoder_rows == "train" else raw.take(train_mask | held_out_masks[0])
    encoder = fit_encoder(
        encoder_rows, options.dtype, spec.scaling or "standard", is_log, options.target_scaling, spec.max_ngrams
    )
    if source_encoder:
        encoder = transfer_encoder(encoder, source_encoder, options.target_scaling)
    if positive_class is not None and isinstance(targets := encoder.targets, CategoricalTargets):
        encoder = replace(encoder, targets=replace(targets, positive_index=targets.classes[0].index(positive_class)))
    dataset = encode_dataset(encoder, raw, in_place=in_place)
    train = dataset.take(train_mask)
    hashes = dict(raw.hashes)
    held_out: dict[str, Dataset] = {}
    image_names: dict[str, Array | None] = dict.fromkeys(("train", "validation", "test"), raw.image_names)
    for name, mask in zip(("validation", "test"), held_out_masks, strict=True):
        if isinstance(path := getattr(spec, name), Path):
            held_out[name], hashes[name], image_names[name] = read_dataset(encoder, path, spec.get_read_options())
            if not _warn_if_duplicate_file(name, hashes):
                _warn_about_shared_rows(name, held_out[name], train)
        elif mask.any():
            held_out[name] = dataset.take(mask)
    return DataSplits(
        encoder,
        train,
        held_out.get("validation") or None,
        held_out.get("test") or None,
        spec,
        hashes,
        raw.column_summaries,
        raw_train.split_keys,
        raw.describe_split(),
        raw.targets,
        image_names,
    )


def _get_fraction(split: float | Path | None) -> float:
    return 0.0 if isinstance(split, Path) or split is None else split


def _warn_if_duplicate_file(name: str, hashes: DataHashes) -> bool:
    """Log a warning and return True if the file of the split `name` has the same hash as another in `hashes`."""
    duplicate = next((other for other, digest in hashes.items() if other != name and digest == hashes[name]), None)
    if duplicate:
        message = "data.%s has the same rows as data.%s, so its metrics are optimistically biased; set it to a fraction"
        log.warning(message, name, duplicate)
    return bool(duplicate)


def _warn_about_shared_rows(name: str, held_out: Dataset, train: Dataset) -> None:
    if shared_count := count_shared_rows(train, held_out):
        level = logging.WARNING if shared_count >= MIN_BIASING_FRACTION * len(held_out) else logging.INFO
        log.log(
            level,
            f"{shared_count:,} of the {len(held_out):,} rows of data.{name} are duplicates of training rows, which "
            "biases its metrics optimistically; remove them from one of the files",
        )
