"""Selects and weights the candidates of a portfolio, from the rows that their members held out.

Weights that are selected on some rows would be optimistically biased on those rows. The validation metrics therefore
score each partition of the rows with the weights that the other partitions select.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.model.greedy_selection import CandidateScores, select_weights
from nntrain.model.member import Member
from nntrain.model.out_of_fold import MemberFold, MixtureFold
from nntrain.model.validation_logits import MAX_PARTITIONS
from nntrain.rng import sample_indices
from nntrain.stored_format import CandidateSummary

MAX_ROWS_PER_FOLD = 5000
MAX_LOGITS_PER_FOLD = 1 << 20
MAX_DUPLICATE_ROWS = 1000
MIN_LOG_LIKELIHOOD_RATIO = -50.0  # to the best candidate for a row

type SharedFold = Mapping[str, MemberFold]
"""One member of each of several candidates, by name. All of them held out the same rows."""


class SelectionRows(NamedTuple):
    """The `dataset` that the folds index, and how much each of its rows counts."""

    dataset: Dataset
    class_weights: Array | None = None
    duplicate_fraction: float = 0.0  # of new rows that are expected to duplicate a training row of `dataset`


class PortfolioSelection:
    """The first of `folds` have all candidates, and the others have only those that passed the screening."""

    def __init__(self, folds: Sequence[SharedFold], rows: SelectionRows, max_selected: int) -> None:
        self.folds = folds
        self.rows = rows
        self.max_selected = max_selected
        self._screening_folds = [fold for fold in folds if len(fold) == len(folds[0])]
        self._scores = [_score_fold(fold, rows) for fold in folds]
        self.weights = self.select_weights(max_selected)

    def select_weights(self, max_count: int) -> dict[str, float]:
        """Return the weights of at most `max_count` of the candidates that have all folds."""
        names = list(self.folds[-1])
        weights = select_weights(self._collect_scores(names), max_count)
        return {name: float(weight) for name, weight in zip(names, weights, strict=True) if weight}

    @property
    def member_folds(self) -> list[MemberFold]:
        return [member for fold in self.folds for member in fold.values()]

    def weigh_members(self) -> list[Member]:
        """Return the members of the selected candidates, each with the weight of its candidate."""
        members = []
        for fold in self.folds:
            for name, weight in self.weights.items():
                fold[name].member.weight = weight
                members.append(fold[name].member)
        return members

    def cross_fit_folds(self) -> list[MixtureFold]:
        """Return each fold as a mixture of its members, whose weights for a row were selected without that row.

        The screening selected among all candidates on the first folds, so those rows repeat that selection.
        """
        by_partition = {names: self._select_by_partition(names) for names in dict.fromkeys(map(tuple, self.folds))}
        mixtures = []
        for fold in self.folds:
            weights = by_partition[tuple(fold)]
            is_used = weights.any(0)
            members = [member for member, used in zip(fold.values(), is_used, strict=True) if used]
            mixtures.append(MixtureFold(members, weights[:, is_used][members[0].indices % MAX_PARTITIONS]))
        return mixtures

    @cached_property
    def candidate_summaries(self) -> list[CandidateSummary]:
        """The weight of each candidate, and its score on the screening folds and on all folds."""
        summaries: list[CandidateSummary] = []
        for name, first in self.folds[0].items():
            members = [fold[name] for fold in self.folds if name in fold]
            head = first.member.head
            metric = head.primary_metric if len(head.targets.names) == 1 else "loss"
            accumulator = head.create_evaluator([metric])
            scores = []
            for member in _remove_overlaps(members):
                for predictions in _subsample_fold(member).iter_predictions(self.rows.dataset):
                    accumulator.update(*predictions)
                scores.append(accumulator.compute_metrics()[metric])
            summaries.append(
                {
                    "name": name,
                    "members": len(members),
                    "parameters": first.member.network.parameter_count,
                    "metric": metric,
                    "screening": scores[len(self._screening_folds) - 1],
                    "validation": scores[-1] if len(members) == len(self.folds) else None,
                    "weight": self.weights.get(name, 0.0),
                }
            )
        return summaries

    def _select_by_partition(self, names: Sequence[str]) -> Array:
        """Return the (partitions, names) weights that are selected without each partition."""
        scores = self._collect_scores(names)
        masks = (scores.row_indices % MAX_PARTITIONS != partition for partition in range(MAX_PARTITIONS))
        return np.array([select_weights(scores.take_rows(mask), self.max_selected) for mask in masks])

    def _collect_scores(self, names: Sequence[str]) -> CandidateScores:
        """Return the scores of the candidates `names`, on all folds that have each of them."""
        parts = [
            scores._replace(values=scores.values[[list(fold).index(name) for name in names]])
            for fold, scores in zip(self.folds, self._scores, strict=True)
            if fold.keys() >= set(names)
        ]
        return _concatenate_scores(parts)


def _score_fold(fold: SharedFold, rows: SelectionRows) -> CandidateScores:
    """Score the members of `fold` on its rows, and on training rows in place of the expected duplicates."""
    held_out = _score_members([_subsample_fold(member) for member in fold.values()], rows)
    if not rows.duplicate_fraction:
        return held_out
    training_rows = np.delete(np.arange(len(rows.dataset)), next(iter(fold.values())).indices)
    indices = training_rows[sample_indices(len(training_rows), MAX_DUPLICATE_ROWS)]
    duplicates = _score_members([MemberFold(member.member, indices) for member in fold.values()], rows)
    odds = rows.duplicate_fraction / (1 - rows.duplicate_fraction)
    row_weights = duplicates.row_weights * odds * len(held_out.row_indices) / len(indices)
    return _concatenate_scores([held_out, duplicates._replace(row_weights=row_weights)])


def _remove_overlaps(folds: Sequence[MemberFold]) -> Iterator[MemberFold]:
    """Yield each of `folds` without the rows of earlier ones, so that a row counts once, as in the validation metrics.

    A fold without any other row, as with a shared validation split, is yielded whole.
    """
    seen_indices = np.empty(0, int)
    for fold in folds:
        new_indices = fold.indices[~np.isin(fold.indices, seen_indices)]
        seen_indices = np.concatenate([seen_indices, new_indices])
        yield fold.select_rows(new_indices) if len(new_indices) else fold


def _subsample_fold(fold: MemberFold) -> MemberFold:
    max_count = min(MAX_ROWS_PER_FOLD, MAX_LOGITS_PER_FOLD // fold.logit_count)
    return fold.select_rows(fold.indices[sample_indices(len(fold.indices), max_count)])


def _score_members(members: Sequence[MemberFold], rows: SelectionRows) -> CandidateScores:
    """Return the residuals of `members` if they are judged by the mean of one target, or else their likelihoods."""
    head = members[0].member.head
    are_residuals = head.primary_metric in ("rmse", "deviance") and len(head.targets.names) == 1

    def compute_values(part: HeldOutPredictions) -> Array:
        if are_residuals:
            return (part.encoded - part.distribution.encoded_mean)[:, 0]
        return -head.compute_losses(part.distribution, part.encoded)

    def compute_row_weights(part: HeldOutPredictions) -> Array:
        if rows.class_weights is None:
            return part.weights
        return part.weights * rows.class_weights[part.encoded[:, 0].astype(np.intp)]

    by_member = [list(member.iter_predictions(rows.dataset)) for member in members]
    values = np.array([np.concatenate([compute_values(part) for part in parts]) for parts in by_member], float)
    row_weights = np.concatenate([compute_row_weights(part) for part in by_member[0]])
    if are_residuals:
        row_weights = row_weights * ~find_dominant_rows(np.abs(values).min(0)[:, None])
    else:
        values = np.exp(np.fmax(values - values.max(0), MIN_LOG_LIKELIHOOD_RATIO))
    return CandidateScores(values, row_weights, members[0].indices, are_residuals)


def _concatenate_scores(parts: Sequence[CandidateScores]) -> CandidateScores:
    values, row_weights, row_indices, are_residuals = zip(*parts, strict=True)
    return CandidateScores(np.hstack(values), np.hstack(row_weights), np.hstack(row_indices), are_residuals[0])
