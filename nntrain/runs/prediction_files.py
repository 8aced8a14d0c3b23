"""The files of held-out predictions: out_of_fold.csv of a bagged run, and the columns of predictions.csv of `cv`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nntrain.config.data_splits import DataSplits
from nntrain.data.disk_dataset import get_file_row_indices
from nntrain.data.splits import assign_bagging_folds
from nntrain.dataset import Array
from nntrain.distributions.base import Distribution
from nntrain.heads.columns import ColumnOptions, Columns
from nntrain.heads.targets import ClassTargets, Targets
from nntrain.io.atomic_write import atomic_write
from nntrain.io.cells import EncodedLabels
from nntrain.io.table_writer import write_table
from nntrain.model.model import Model
from nntrain.runs.load import build_member_folds, has_out_of_fold_members, iter_out_of_fold_blocks

if TYPE_CHECKING:
    from nntrain.model.portfolio import PortfolioSelection

log = logging.getLogger("nntrain")

MAX_PROBABILITIES = 50_000_000  # rows x classes in one file, which takes about 1 GB


def write_out_of_fold_file(
    path: Path, model: Model, splits: DataSplits, fold_logits: list[Array | None], selection: PortfolioSelection | None
) -> None:
    """Write the out-of-fold predictions of `model` for `splits.train` to `path`, in blocks, if it has any.

    Those of a portfolio have the cross-fitted weights of its `selection`, as its validation metrics do.
    """
    if not (model.spec.folds and has_out_of_fold_members(model)):
        return
    folds = selection.cross_fit_folds() if selection else build_member_folds(model, splits, fold_logits)
    file_rows = get_file_row_indices(splits.train)
    fold_indices = assign_bagging_folds(splits.split_keys, model.spec.folds, model.seed)
    options = model.make_column_options()._replace(make_label_column=EncodedLabels)
    omits_probabilities = should_omit_probabilities(len(file_rows), model.targets)
    if omits_probabilities:
        log_omitted_probabilities(path.name)

    def iter_batches() -> Iterator[Columns]:
        for block in iter_out_of_fold_blocks(model, splits, folds):
            rows = file_rows[block.indices]
            row_columns = build_row_columns(
                model.targets, rows, fold_indices[block.indices], splits.parsed_targets[rows]
            )
            yield row_columns | build_prediction_columns(model, block.distribution, options, omits_probabilities)

    with atomic_write(path) as file:
        write_table(file, iter_batches())


def build_row_columns(targets: Targets, file_rows: Array, fold_indices: Array, parsed_targets: Array) -> Columns:
    """Return the one-based numbers of the zero-based `file_rows` and `fold_indices`, and the true values."""
    names = [f"{name}_target" for name in targets.names] if len(targets.names) > 1 else ["target"]
    true_values = dict(zip(names, targets.format_columns(parsed_targets), strict=True))
    return {"row": file_rows + 1, "fold": fold_indices.astype(int) + 1, **true_values}


def build_prediction_columns(
    model: Model, distribution: Distribution, options: ColumnOptions, omits_probabilities: bool
) -> Columns:
    columns = model.head.build_columns(distribution, options)
    return {"prediction": columns["prediction"]} if omits_probabilities else columns


def should_omit_probabilities(row_count: int, targets: Targets) -> bool:
    """Return whether `row_count` rows of `targets` are too many for a probability column for each class."""
    class_count = targets.output_count
    return isinstance(targets, ClassTargets) and class_count > 2 and row_count * class_count > MAX_PROBABILITIES


def log_omitted_probabilities(file_name: str) -> None:
    log.info(f"{file_name} omits the class probabilities, which exceed {MAX_PROBABILITIES:,} values")
