"""Fits a model's noise, calibration and decision threshold to held-out rows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.config.data_splits import DataSplits
from nntrain.dataset import Array, Dataset
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.heads.base import Head
from nntrain.heads.calibration import CalibrationCurve, HeldOutPredictions, fit_calibration_curve, fit_likelihood_factor
from nntrain.model.model import Model
from nntrain.model.out_of_fold import HeldOutFold, OutOfFoldPredictions, build_model_folds, compute_out_of_fold_metrics
from nntrain.model.validation_logits import MAX_SMALL_SPLIT_ROWS, make_cross_fitting_masks
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.heads.thresholds import ThresholdChoice

MAX_SMALL_SAMPLE_ROWS = 100  # up to this many held-out rows, sharpening costs more on new rows than it gains
MAX_QUANTILE_ROWS = 20_000
MAX_LEARNED_SCALE_FACTOR = 2  # a larger factor shows that the members interpolate their training rows
MAX_PSEUDO_COUNT = 2  # as in Laplace's rule of succession
MAX_SMOOTHED_ROWS = 50  # the pseudo-count falls linearly to 0 here, because it makes separable classes underconfident
SELECTION_BIAS_ROWS = 20  # the residuals of a best epoch are about 20 / rows too small on the rows that selected it


class HeadCalibration(NamedTuple):
    """The out-of-fold `predictions` of one independent head, and the `factor` that is fitted to a `sample` of them."""

    predictions: OutOfFoldPredictions
    sample: HeldOutPredictions
    factor: float
    bias_correction: float = 1.0  # multiplies the factor for new rows


def calibrate_model(model: Model, splits: DataSplits, folds: Sequence[HeldOutFold]) -> None:
    """Calibrate `model` in place, and store validation metrics that cannot be recomputed from it.

    `folds` index `splits.validation` if it has rows, and otherwise `splits.train`. It is empty without held-out rows.
    """
    spec = model.spec
    model.threshold = spec.threshold if isinstance(spec.threshold, float) else None
    is_cross_fitted = spec.portfolio or any(fold.has_logits for fold in folds)
    if folds and (_fits_factor(model) or spec.threshold_objective or is_cross_fitted or not splits.validation):
        _pool_noise(model, folds)
        _fit_to_held_out_rows(model, splits, folds)
    if spec.refit and splits.validation and not model.validation_metrics:
        model.validation_metrics = model.compute_metrics(splits.validation.iter_chunks())


def fit_factor(model: Model, predictions: HeldOutPredictions) -> float | Array:
    """Return the calibration factor of `model` for `predictions`, or that of each of several heads."""
    pairs = zip(model.head.independent_heads, model.head.split_predictions(predictions), strict=True)
    return _stack_factors([_fit_head_factor(model, head, part) for head, part in pairs])


def _stack_factors(factors: list[float]) -> float | Array:
    return factors[0] if len(factors) == 1 else np.array(factors)


def _fit_head_factor(model: Model, head: Head, predictions: HeldOutPredictions) -> float:
    """Return the factor of `head`, one of the independent heads of `model`, or 1 if it is not calibrated."""
    if not _fits_head_factor(model, head) or not predictions.weights.any():
        return 1.0
    method = model.spec.calibration_method
    if not _is_small_sample(model, predictions):
        return head.fit_calibration(predictions, method)
    if not head.uses_temperature:
        return max(head.fit_calibration(predictions, method), 1.0)
    pseudo_count = MAX_PSEUDO_COUNT * max(1 - predictions.count_effective_rows() / MAX_SMOOTHED_ROWS, 0.0)
    return max(fit_likelihood_factor(predictions, pseudo_count), 1.0)


def _fits_head_factor(model: Model, head: Head) -> bool:
    return _fits_factor(model) and (bool(model.spec.calibrate) or head.needs_noise)


def _fits_factor(model: Model) -> bool:
    """An ensemble's noise always needs a factor, because the members' disagreement adds to the mixture's variance."""
    return bool(model.spec.calibrate) or sum(member.noise is not None for member in model.members) > 1


def _is_small_sample(model: Model, predictions: HeldOutPredictions) -> bool:
    return model.spec.small_sample_correction and predictions.count_effective_rows() <= MAX_SMALL_SAMPLE_ROWS


def _fit_to_held_out_rows(model: Model, splits: DataSplits, folds: Sequence[HeldOutFold]) -> None:
    spec = model.spec
    predictions = OutOfFoldPredictions.from_splits(model, splits, folds)
    sample = predictions.mix_calibration_sample()
    factor = fit_factor(model, sample)
    tunes_threshold = bool(spec.threshold_objective)
    if tunes_threshold:
        choice = _choose_threshold(model, predictions.mix_members().calibrate(factor))
        model.threshold, model.threshold_shortfall = choice

    if splits.validation:
        should_cross_fit = len(splits.validation) <= MAX_SMALL_SPLIT_ROWS
    else:
        should_cross_fit = tunes_threshold or _is_small_sample(model, sample)
    if should_cross_fit and spec.small_sample_correction and not predictions.is_subsample:
        model.validation_metrics = _compute_cross_fitted_metrics(model, predictions.mix_members(), factor)
    elif spec.portfolio or not splits.validation:
        model.validation_metrics = compute_out_of_fold_metrics(model, splits.validation or splits.train, folds, factor)

    if _fits_factor(model):
        _calibrate_ensemble(model, splits, folds, predictions, sample, factor)
    is_recall_required = spec.threshold_objective and spec.threshold_objective[0] == "recall"
    if is_recall_required and len(model.members) > 1 and not splits.validation:
        _lower_threshold_for_ensemble(model, splits.train, predictions.mix_members().calibrate(factor))


def _calibrate_ensemble(
    model: Model,
    splits: DataSplits,
    folds: Sequence[HeldOutFold],
    predictions: OutOfFoldPredictions,
    sample: HeldOutPredictions,
    factor: float | Array,
) -> None:
    """Apply the calibration of the whole ensemble, given the `factor` of a `sample` of the held-out `predictions`."""
    by_head = predictions.split_by_head(), model.head.split_predictions(sample), np.ravel(factor).tolist()
    calibrations = list(map(HeadCalibration, *by_head, strict=True))
    if any(fold.has_logits for fold in folds):
        calibrations = _refit_to_final_weights(model, splits, folds, calibrations)
    model_factors = [_extrapolate_factor(model, calibration) for calibration in calibrations]
    curves = [_fit_curve(model, calibration) for calibration in calibrations]
    model.calibration_curves = curves if any(curves) else []
    has_duplicates = model.head.calibrates_duplicates and splits.split_keys.originals is not None
    if has_duplicates and model.spec.calibrate is True and not _is_small_sample(model, sample):
        from nntrain.model.duplicate_calibration import fit_duplicate_ratio

        _, held_out, held_out_factor, _ = calibrations[0]
        if curves[0]:
            held_out = held_out.calibrate(curves[0].compute_factors(held_out.distribution))
        model_factors[0] *= fit_duplicate_ratio(model, splits, held_out, held_out_factor, model_factors[0])
    _apply_factor(model, _stack_factors(model_factors))


def _refit_to_final_weights(
    model: Model, splits: DataSplits, folds: Sequence[HeldOutFold], calibrations: Sequence[HeadCalibration]
) -> list[HeadCalibration]:
    """Return `calibrations`, refitted for the heads whose factor does not carry over from the epochs of `folds`.

    From epoch to epoch, logits grow and learned scales shrink.
    """
    spec = model.spec
    heads = [calibration.predictions.head for calibration in calibrations]
    learns_scale = [spec.conditional_calibration and not (head.uses_temperature or head.needs_noise) for head in heads]
    refitted = list(calibrations)
    if not spec.calibrate or not (model.head.uses_temperature or any(learns_scale)):
        return refitted
    if any(learns_scale):  # `folds` may include candidates that a portfolio rejected, whose scales differ
        final_folds = build_model_folds(model, [fold.indices for fold in folds], [])
    else:
        final_folds = [fold.drop_logits() for fold in folds]
    for index, part in enumerate(OutOfFoldPredictions.from_splits(model, splits, final_folds).split_by_head()):
        if part.head.uses_temperature or learns_scale[index]:
            sample = part.mix_calibration_sample()
            bias = SELECTION_BIAS_ROWS / (len(part.indices) + MAX_SMALL_SAMPLE_ROWS) if learns_scale[index] else 0.0
            refitted[index] = HeadCalibration(part, sample, _fit_head_factor(model, part.head, sample), 1 + bias)
    return refitted


def _fit_curve(model: Model, calibration: HeadCalibration) -> CalibrationCurve | None:
    """Return the curve that corrects `calibration.factor`, or None if that factor applies to all rows.

    The mean of a log-transformed target depends on the factor, so a curve would distort its prediction.
    """
    spec = model.spec
    head = calibration.predictions.head
    if not (spec.calibrate and spec.conditional_calibration) or head.density_dimension != 1 or head.targets.log:
        return None
    fit_bin_factor = partial(head.fit_calibration, method=spec.calibration_method)
    return fit_calibration_curve(calibration.sample, calibration.factor, fit_bin_factor)


def _choose_threshold(model: Model, predictions: HeldOutPredictions) -> ThresholdChoice:
    """Return the threshold for the objective in model.threshold, for the one binary target of `model`."""
    from nntrain.heads.thresholds import choose_threshold

    assert model.spec.threshold_objective
    return choose_threshold(*_get_binary_problem(model, predictions), *model.spec.threshold_objective)


def _get_binary_problem(model: Model, predictions: HeldOutPredictions) -> tuple[Array, Array, Array]:
    """Return the (rows,) positive-class probabilities, outcomes and weights of the one binary target of `model`."""
    pairs = zip(model.head.independent_heads, model.head.split_predictions(predictions), strict=True)
    head, part = next((head, part) for head, part in pairs if len(head.class_labels) == 2)
    probabilities, is_positive = part.distribution.get_binary_problems(part.encoded, head.positive_index)
    return probabilities[:, 0], is_positive[:, 0], part.weights


def _lower_threshold_for_ensemble(model: Model, train: Dataset, out_of_fold: HeldOutPredictions) -> None:
    """Lower the threshold until `model` predicts as large a fraction of `train` positive as `out_of_fold` does.

    Averaging narrows the distribution of the probabilities, so the same threshold would have a lower recall.
    """
    assert model.threshold is not None
    probabilities, _, weights = _get_binary_problem(model, out_of_fold)
    rows = train.take(np.arange(0, len(train), ceil_div(len(train), MAX_QUANTILE_ROWS)))
    problems = [_get_binary_problem(model, batch) for _, batch in model.iter_scored_batches(rows.iter_chunks())]
    ensemble_probabilities, _, ensemble_weights = map(np.concatenate, zip(*problems, strict=True))
    if weights.any() and ensemble_weights.any():
        level = np.average(probabilities < model.threshold, weights=weights)
        quantile = np.quantile(ensemble_probabilities, level, weights=ensemble_weights, method="inverted_cdf")
        model.threshold = min(model.threshold, float(quantile))


def _extrapolate_factor(model: Model, calibration: HeadCalibration) -> float:
    """Return the factor of the whole ensemble, given the `calibration` of its out-of-fold predictions."""
    predictions, sample, factor, bias_correction = calibration
    head = predictions.head
    is_small = _is_small_sample(model, sample)
    if not _fits_head_factor(model, head) or (is_small and head.uses_temperature):
        return factor
    ratio = predictions.extrapolate_calibration()
    has_varying_scale = head.ensemble_gain > 1
    if has_varying_scale and model.spec.conditional_calibration:
        ratio = math.sqrt(ratio * predictions.decompose_calibration(factor))  # both estimates are noisy
    extrapolated = factor * bias_correction * ratio
    if has_varying_scale and not model.spec.conditional_calibration and factor > MAX_LEARNED_SCALE_FACTOR:
        # The learned scales have collapsed to the training residuals. A member's errors are then mostly its variance,
        # which the spread of a whole ensemble covers far better than that of two members.
        extrapolated = min(extrapolated, max(factor * ratio ** math.log(factor, MAX_LEARNED_SCALE_FACTOR), 1.0))
    return max(extrapolated, 1.0) if is_small else extrapolated


def _compute_cross_fitted_metrics(model: Model, predictions: HeldOutPredictions, factor: float | Array) -> Metrics:
    """Score each partition of `predictions` with a threshold that is fitted to the other partitions.

    On a small sample, `factor` is refitted likewise.
    """
    accumulator = model.head.create_evaluator(threshold=model.threshold)
    is_small = _is_small_sample(model, predictions)
    for mask in make_cross_fitting_masks(len(predictions.weights)):
        others = predictions.take(np.flatnonzero(~mask))
        if is_small and len(others.weights):
            factor = fit_factor(model, others)
        if model.spec.threshold_objective:
            accumulator.threshold = _choose_threshold(model, others.calibrate(factor)).threshold
        accumulator.update(*predictions.take(np.flatnonzero(mask)).calibrate(factor))
    return accumulator.compute_metrics()


def _apply_factor(model: Model, factor: float | Array) -> None:
    """Store `factor` as the calibration of `model` or, without model.calibrate, in the noise of its members."""
    if model.spec.calibrate:
        model.calibration = factor
        return
    for member in model.members:
        if member.noise is not None:
            member.noise = member.noise * factor


def _pool_noise(model: Model, folds: Sequence[HeldOutFold]) -> None:
    """Give all members the root mean square of their noises, except those that an outlier in a tiny fold inflated.

    `folds` may have further members: those of the candidates of a portfolio that were not selected.
    """
    members = [member for member in model.members if member.noise is not None]
    if len(members) < 2:
        return
    noises = np.array([member.noise for member in members])
    if model.head.robust_noise:
        noises = noises[~find_dominant_rows(noises)]
    pooled = np.sqrt(np.mean(np.square(noises), 0))
    for member in (*members, *(member for fold in folds for member in fold.members)):
        member.noise = pooled
