"""Out-of-fold predictions: each member predicts the rows that were held out from its training."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import batched, zip_longest
from typing import NamedTuple, Self

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.config.data_splits import DataSplits
from nntrain.dataset import Array, Dataset
from nntrain.distributions.base import concatenate_rows, mix_distributions
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.model.member import Member
from nntrain.model.model import Model
from nntrain.stored_format import Metrics

MAX_PREDICTED_LOGITS = 1 << 22  # rows x logits of the members that predict them, in memory at a time
MAX_CALIBRATION_LOGITS = 1 << 16  # rows x logits, which is enough to fit one factor
MIN_SAMPLE_ROWS = 500  # takes precedence over both limits
MIN_PART_WEIGHT = 1e-30  # in place of 0, whose logarithm is not finite
MIN_GAINED_RATIO = 0.8  # `Head.ensemble_gain` does not lower an extrapolated ratio below this
MAX_RELATIVE_DISAGREEMENT = 2.0  # of one row, to its predicted variance. Residuals have heavy tails
MAX_RELATIVE_SQUARED_ERROR = 6.0  # likewise
MIN_VARIANCE_RATIO = 0.25


class MemberFold(NamedTuple):
    """The ascending `indices` of the rows that `member` held out, and optional precomputed `logits` for them."""

    member: Member
    indices: Array
    logits: Array | None = None

    @property
    def members(self) -> list[Member]:
        return [self.member]

    @property
    def weight(self) -> float:
        return self.member.weight

    @property
    def logit_count(self) -> int:
        return self.member.head.logit_count

    @property
    def has_logits(self) -> bool:
        return self.logits is not None

    def drop_logits(self) -> MemberFold:
        return self._replace(logits=None)

    def select_rows(self, indices: Array) -> MemberFold:
        is_selected = np.isin(self.indices, indices)
        logits = None if self.logits is None else self.logits[is_selected]
        return MemberFold(self.member, self.indices[is_selected], logits)

    def iter_predictions(self, dataset: Dataset) -> Iterator[HeldOutPredictions]:
        start = 0
        for chunk in dataset.take(self.indices).iter_chunks():
            assert chunk.targets is not None
            if self.logits is None:
                distribution = self.member.predict_distribution(chunk)
            else:
                logits = self.logits[start : start + len(chunk)]
                distribution = self.member.head.predict_distribution(logits, self.member.noise)
            weights = np.ones(len(chunk)) if chunk.weights is None else chunk.weights[chunk.row_indices]
            yield HeldOutPredictions(distribution, chunk.targets[chunk.row_indices], weights)
            start += len(chunk)


class MixtureFold(NamedTuple):
    """Several `parts` that held out the same rows, mixed with (rows, parts) `part_weights`. It acts as one member."""

    parts: Sequence[MemberFold]
    part_weights: Array
    weight: float = 1.0

    @property
    def members(self) -> list[Member]:
        return [part.member for part in self.parts]

    @property
    def indices(self) -> Array:
        return self.parts[0].indices

    @property
    def logit_count(self) -> int:
        return sum(part.logit_count for part in self.parts)

    @property
    def has_logits(self) -> bool:
        return any(part.has_logits for part in self.parts)

    def drop_logits(self) -> MixtureFold:
        return self._replace(parts=[part.drop_logits() for part in self.parts])

    def select_rows(self, indices: Array) -> MixtureFold:
        is_selected = np.isin(self.indices, indices)
        return MixtureFold([part.select_rows(indices) for part in self.parts], self.part_weights[is_selected])

    def iter_predictions(self, dataset: Dataset) -> Iterator[HeldOutPredictions]:
        remaining = np.maximum(self.part_weights, MIN_PART_WEIGHT)
        for by_part in zip(*(part.iter_predictions(dataset) for part in self.parts), strict=True):
            weights, remaining = np.split(remaining, [len(by_part[0].weights)])
            yield by_part[0]._replace(distribution=mix_distributions([part.distribution for part in by_part], weights))


type HeldOutFold = MemberFold | MixtureFold


def build_model_folds(model: Model, fold_indices: Sequence[Array], logits: Sequence[Array | None]) -> list[HeldOutFold]:
    """Return a fold of the bagged `model` for each of `fold_indices`. `logits` is empty, or has each member's."""
    candidate_count = len(model.members) // len(fold_indices)
    folds: list[HeldOutFold] = []
    for indices, pairs in zip(
        fold_indices, batched(zip_longest(model.members, logits), candidate_count, strict=True), strict=True
    ):
        parts = [MemberFold(member, indices, member_logits) for member, member_logits in pairs]
        weights = np.tile([part.weight for part in parts], (len(indices), 1))
        folds.append(MixtureFold(parts, weights) if candidate_count > 1 else parts[0])
    return folds


class OutOfFoldPredictions:
    """The predictions of all `folds`. `indices` has the rows of `dataset` that at least one member held out.

    Each of those rows has predictions from at least `members_per_row` members.
    """

    def __init__(
        self, model: Model, dataset: Dataset, folds: Sequence[HeldOutFold], is_subsample: bool = False
    ) -> None:
        self.is_subsample = is_subsample
        self.head = model.head
        self.member_count = len(folds)
        parts = [predictions for fold in folds for predictions in fold.iter_predictions(dataset)]
        distributions, encoded, weights = zip(*parts, strict=True)
        self._all = HeldOutPredictions(
            concatenate_rows(distributions), np.concatenate(encoded), np.concatenate(weights)
        )
        self._member_weights = np.repeat([fold.weight for fold in folds], [len(fold.indices) for fold in folds])
        row_indices = np.concatenate([fold.indices for fold in folds])
        self._order = np.argsort(row_indices, kind="stable")
        self.indices, self._offsets, self._counts = np.unique(
            row_indices[self._order], return_index=True, return_counts=True
        )
        self.members_per_row = int(self._counts.min())

    @classmethod
    def from_splits(cls, model: Model, splits: DataSplits, folds: Sequence[HeldOutFold]) -> Self:
        """Predict the rows of `folds`, which index `splits.validation` if it has rows, and otherwise `splits.train`.

        If the predictions would exceed `MAX_PREDICTED_LOGITS`, only evenly spaced rows are predicted.
        """
        indices, block_count = _plan_blocks(folds)
        if block_count > 1:
            folds = [fold.select_rows(indices[::block_count]) for fold in folds]
        return cls(model, splits.validation or splits.train, folds, is_subsample=block_count > 1)

    def split_by_head(self) -> list[Self]:
        """Return the predictions of each of `head.independent_heads`, on the rows that have its target."""
        if len(heads := self.head.independent_heads) == 1:
            return [self]
        parts = []
        for index, (head, marginal) in enumerate(zip(heads, self._all.distribution.get_marginals(), strict=True)):
            encoded = self._all.encoded[:, index, None]
            is_observed = ~np.isnan(encoded[self._order[self._offsets], 0])
            part = copy(self)
            part.head = head
            part.indices = self.indices[is_observed]
            part._all = HeldOutPredictions(marginal, encoded, self._all.weights)
            part._offsets = self._offsets[is_observed]
            part._counts = self._counts[is_observed]
            parts.append(part)
        return parts

    def mix_members(self) -> HeldOutPredictions:
        """Return the mixture of `members_per_row` members for every row."""
        return self._mix_rows(self._offsets, self.members_per_row)

    def mix_calibration_sample(self) -> HeldOutPredictions:
        """Return `mix_members` for enough rows to fit a calibration factor."""
        return self._mix_rows(self._subsample_offsets(self._offsets), self.members_per_row)

    def extrapolate_calibration(self) -> float:
        """Return the ratio of the calibration factor for all members to that for `members_per_row` members.

        A larger mixture has less error and more variance. Both effects are linear in 1 / members, so they are
        extrapolated from the change between one member and several, on the rows that several members held out.
        """
        shared_count = max(self.members_per_row, 2)
        is_selected = self._counts >= shared_count
        if self.head.density_dimension:  # both factors must omit the same outliers, however many members predict them
            residuals = self._all.encoded - self._all.distribution.encoded_mean
            is_selected &= ~find_dominant_rows(residuals[self._order[self._offsets]])
        offsets = self._subsample_offsets(self._offsets[is_selected])
        if self.members_per_row == self.member_count or not len(offsets):
            return 1.0
        single = self._mix_rows(np.concatenate([offsets + member for member in range(shared_count)]), 1)
        mixed = self._mix_rows(offsets, shared_count)
        ratio = min(
            self.head.fit_calibration(mixed, "likelihood") / self.head.fit_calibration(single, "likelihood"), 1.0
        )
        exponent = (1 / self.members_per_row - 1 / self.member_count) / (1 - 1 / shared_count)
        return max(ratio ** (exponent * self.head.ensemble_gain), min(ratio**exponent, MIN_GAINED_RATIO))

    def decompose_calibration(self, factor: float) -> float:
        """Return a second estimate of `extrapolate_calibration`, given the `factor` for `members_per_row` members.

        The variance between members is part of their squared error. Mixing them removes it from the error and adds it
        to the predicted variance, so the variance of the components must decrease by twice that amount.
        """
        offsets = self._subsample_offsets(self._offsets[self._counts >= 2])
        pair = [self._mix_rows(offsets + member, 1).calibrate(factor) for member in range(2)]
        _, encoded, row_weights = pair[0]
        weights = row_weights[:, None] * ~np.isnan(encoded)
        distributions = [predictions.distribution for predictions in pair]
        means = np.array([part.encoded_mean for part in distributions])
        variances = np.mean([(part.compute_std() / part.targets.scale) ** 2 for part in distributions], 0)
        component_variances = np.mean(
            [part.average_components(part.get_encoded_moments()[1] ** 2) for part in distributions], 0
        )
        disagreements = means.var(0, ddof=1) * (1 / self.members_per_row - 1 / self.member_count)
        squared_errors = np.nan_to_num(np.square(means - encoded).mean(0))
        disagreement = np.sum(weights * np.minimum(disagreements / variances, MAX_RELATIVE_DISAGREEMENT))
        squared_error = np.sum(weights * np.minimum(squared_errors / variances, MAX_RELATIVE_SQUARED_ERROR))
        if not squared_error:
            return 1.0
        component_fraction = np.average(component_variances / variances, weights=weights)
        return max(1 - 2 * disagreement / squared_error / component_fraction, MIN_VARIANCE_RATIO) ** 0.5

    def _subsample_offsets(self, offsets: Array) -> Array:
        stride = 1 + len(offsets) * self.head.logit_count // MAX_CALIBRATION_LOGITS
        return offsets[:: min(stride, max(len(offsets) // MIN_SAMPLE_ROWS, 1))]

    def _mix_rows(self, offsets: Array, member_count: int) -> HeldOutPredictions:
        """Mix the `member_count` consecutive predictions that start at each of `offsets`, which index `_order`."""
        by_member = [self._order[offsets + member] for member in range(member_count)]
        distributions = [self._all.distribution.take(indices) for indices in by_member]
        distribution = mix_distributions(distributions, self._member_weights[np.array(by_member)].T)
        return HeldOutPredictions(distribution, self._all.encoded[by_member[0]], self._all.weights[by_member[0]])


def compute_out_of_fold_metrics(
    model: Model, dataset: Dataset, folds: Sequence[HeldOutFold], factor: float | Array
) -> Metrics:
    """Return the metrics of all rows of `dataset` that `folds` hold out, with the calibration `factor`."""
    accumulator = model.head.create_evaluator(threshold=model.threshold)
    for block in np.array_split(*_plan_blocks(folds)):
        predictions = OutOfFoldPredictions(model, dataset, [fold.select_rows(block) for fold in folds])
        accumulator.update(*predictions.mix_members().calibrate(factor))
    return accumulator.compute_metrics()


def _plan_blocks(folds: Sequence[HeldOutFold]) -> tuple[Array, int]:
    """Return the ascending rows that `folds` hold out, and the number of blocks in which their predictions fit."""
    indices = np.flatnonzero(np.bincount(np.concatenate([fold.indices for fold in folds])))
    logit_count = sum(len(fold.indices) * fold.logit_count for fold in folds)
    return indices, min(ceil_div(logit_count, MAX_PREDICTED_LOGITS), max(len(indices) // MIN_SAMPLE_ROWS, 1))
