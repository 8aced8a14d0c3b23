"""The rows that each member of a fit holds out, and the predictions of trained members for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nntrain.config.data_splits import DataSplits
from nntrain.config.resolved import ResolvedConfig
from nntrain.data.disk_dataset import concatenate_datasets
from nntrain.data.splits import make_bagging_folds
from nntrain.dataset import Array, Dataset
from nntrain.model.member_trainer import MemberTrainer
from nntrain.model.out_of_fold import MemberFold

if TYPE_CHECKING:
    from nntrain.model.portfolio import PortfolioSelection


class HeldOutRows:
    """With bagging, `fold_indices` has the training rows that each `MemberConfig.fold_index` holds out.

    Otherwise it is None, and all members share the validation split, if there is one.
    """

    def __init__(self, config: ResolvedConfig, splits: DataSplits) -> None:
        self.config = config
        self.splits = splits
        cutoffs = config.settings.training.cutoffs
        self.reduced_max_selected = cutoffs.max_selected if cutoffs else None  # by a time limit
        self.fold_indices: list[Array] | None = None
        if fold_count := config.model.folds:
            self.fold_indices = make_bagging_folds(splits.split_keys, config.model.ensemble, fold_count, config.seed)

    def split_rows(self, fold_index: int) -> tuple[Dataset, Dataset | None]:
        """Return the training and the validation rows of the members with `fold_index`."""
        train = self.splits.train
        if self.fold_indices is None:
            return train, self.splits.validation
        held_out = self.fold_indices[fold_index]
        return train.take(np.delete(np.arange(len(train)), held_out)), train.take(held_out)

    @property
    def refit_rows(self) -> Dataset:
        """The training and the validation rows."""
        splits = self.splits
        return concatenate_datasets(splits.train, splits.validation) if splits.validation else splits.train

    def build_folds(self, trainers: Sequence[MemberTrainer]) -> list[MemberFold]:
        """Return a member with the best weights of each of `trainers`, and the rows on which it chose its epoch."""
        if self.fold_indices:
            indices = [self.fold_indices[trainer.config.fold_index] for trainer in trainers]
            logits = select_fold_logits(trainers)
        else:
            indices = [np.arange(len(self.splits.validation or ()))] * len(trainers)
            histories = [trainer.logit_history for trainer in trainers]
            logits = [history.cross_fit_logits() if history else None for history in histories]
        members = [trainer.create_member(self.config.threads) for trainer in trainers]
        return list(map(MemberFold, members, indices, logits, strict=True))

    def select_candidates(self, trainers: Sequence[MemberTrainer]) -> PortfolioSelection:
        """Weight the candidates of a portfolio on the held-out rows of `trainers`, with their best weights so far."""
        from nntrain.model.portfolio import PortfolioSelection, SelectionRows

        assert self.config.model.portfolio
        folds: dict[int, dict[str, MemberFold]] = {}
        for trainer, fold in zip(trainers, self.build_folds(trainers), strict=True):
            folds.setdefault(trainer.config.fold_index, {})[str(trainer.config.candidate)] = fold
        settings = self.config.settings
        class_weights = settings.training.build_class_weights(self.splits.encoder.targets, self.splits.train)
        rows = SelectionRows(self.splits.validation or self.splits.train, class_weights)
        if self.fold_indices:
            duplicate_fraction = settings.early_stopping.train_weight if settings.early_stopping else None
            rows = SelectionRows(self.splits.train, class_weights, duplicate_fraction or 0.0)
        max_selected = self.reduced_max_selected or self.config.model.portfolio.max_selected
        return PortfolioSelection(list(folds.values()), rows, max_selected)


def select_fold_logits(trainers: Sequence[MemberTrainer]) -> list[Array | None]:
    """Return the fold logits of each of `trainers`, or None for a fold that is evaluated with the best weights."""

    def select_logits(trainer: MemberTrainer) -> Array | None:
        peers = [other for other in trainers if other.config.candidate == trainer.config.candidate]
        histories = [other.logit_history for other in peers if other.logit_history and other is not trainer]
        return trainer.logit_history.select_logits(histories) if trainer.logit_history else None

    return [select_logits(trainer) for trainer in trainers]
