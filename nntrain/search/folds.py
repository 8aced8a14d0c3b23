"""The jobs of cross-validation. The encoder, the weights and the best epoch are all fitted per fold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits, SplitOptions, split_dataset
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.resolved import ResolvedConfig
from nntrain.data.encoding import encode_dataset
from nntrain.data.raw_dataset import RawDataset
from nntrain.data.splits import make_folds
from nntrain.dataset import Array
from nntrain.heads.columns import Columns
from nntrain.model.callbacks import Callback
from nntrain.model.fit import fit_model, train_networks
from nntrain.runs.prediction_files import build_prediction_columns, build_row_columns, should_omit_probabilities
from nntrain.stored_format import MemberTrainerState, Metrics

type NetworkStates = dict[int, MemberTrainerState]
"""The states of trained networks, by their index in the ensemble."""


class Fold(NamedTuple):
    config: Config
    fold_index: int
    fold_count: int

    @property
    def number(self) -> int:
        """The one-based fold number, `fold_index` + 1."""
        return self.fold_index + 1


class PreparedFold(NamedTuple):
    config: ResolvedConfig
    splits: DataSplits
    held_out: RawDataset


class FoldResult(NamedTuple):
    metrics: Metrics
    predictions: Columns  # of predictions.csv


def prepare_fold(raw: RawDataset, fold: Fold) -> PreparedFold:
    """Split and encode the rows of `raw` outside `fold`, and resolve the config from those rows alone."""
    splits, held_out = _split_fold(raw, fold)
    return PreparedFold(resolve_config(fold.config, splits), splits, held_out)


def train_fold_networks(raw: RawDataset, fold: Fold, selection: slice, callbacks: Sequence[Callback]) -> NetworkStates:
    """Train a `selection` of the networks, so that the ensemble of `fold` can use several workers."""
    config, splits, _ = prepare_fold(raw, fold)
    return train_networks(config, splits, selection, callbacks)


def evaluate_fold(
    raw: RawDataset, fold: Fold, trained_networks: Mapping[int, MemberTrainerState], callbacks: Sequence[Callback]
) -> FoldResult:
    """Train the networks that are not in `trained_networks`, and predict the held-out rows of `fold`."""
    if limit := fold.config.training.time_limit:
        from nntrain.model.time_limit.deadline import Deadline
        from nntrain.model.time_limit.fit import fit_before_deadline

        deadline = Deadline(limit)
        splits, held_out = _split_fold(raw, fold)
        model, _ = fit_before_deadline(fold.config, splits, deadline, callbacks)
    else:
        config, splits, held_out = prepare_fold(raw, fold)
        model = fit_model(config, splits, callbacks, trained_networks=trained_networks)
    dataset = encode_dataset(model.encoder, held_out)
    options = model.make_column_options()._replace(make_label_column=_select_label_spellings)
    omits_probabilities = should_omit_probabilities(len(raw), model.targets)
    chunks = [
        build_prediction_columns(model, model.predict_distribution(batch), options, omits_probabilities)
        for chunk in dataset.iter_chunks()
        for _, batch in model.split_into_batches(chunk)
    ]
    rows = held_out.row_indices
    predictions = build_row_columns(model.targets, rows, np.full(len(rows), fold.fold_index), raw.targets[rows])
    predictions |= concatenate_columns(chunks)
    return FoldResult(model.compute_metrics(dataset.iter_chunks()), predictions)


def concatenate_columns(chunks: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _split_fold(raw: RawDataset, fold: Fold) -> tuple[DataSplits, RawDataset]:
    """Return the encoded splits of the rows of `raw` outside `fold`, and the rows of `fold`."""
    config = fold.config
    train_rows, held_out_rows = make_folds(raw.split_keys, fold.fold_count, config.seed)[fold.fold_index]
    return split_dataset(config.data, SplitOptions.from_config(config), raw.take(train_rows)), raw.take(held_out_rows)


def _select_label_spellings(labels: Sequence[str], class_indices: Array) -> Array:
    return np.array(labels, object)[class_indices]
