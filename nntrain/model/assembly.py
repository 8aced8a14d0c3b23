"""Builds a `Model` from trained networks: estimates their noise or posterior, and calibrates their mixture."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.concurrency import ThreadPool
from nntrain.config.member import MemberConfig
from nntrain.data.splits import SplitKeys, make_folds
from nntrain.dataset import Array, ArrayDataset, Dataset, sample_dataset
from nntrain.errors import ConfigError
from nntrain.layers.ridge import expand_features
from nntrain.model.calibration import calibrate_model
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.member import Member
from nntrain.model.member_trainer import MemberTrainer
from nntrain.model.model import Model
from nntrain.model.out_of_fold import HeldOutFold, MemberFold
from nntrain.model.reference import summarize_training_rows
from nntrain.preprocessing.encoder import Encoder
from nntrain.stored_format import Weights
from nntrain.uncertainty.distance import TrainingRange
from nntrain.uncertainty.residual_noise import (
    MAX_NOISE_FOLDS,
    MIN_HELD_OUT_ROWS,
    Fold,
    MeanPredictor,
    compute_student_t_factor,
    estimate_held_out_noise,
    estimate_noise,
    iter_residuals,
)

if TYPE_CHECKING:
    from nntrain.model.portfolio import PortfolioSelection

log = logging.getLogger("nntrain")

MIN_CONCURRENT_SUMMARY_VALUES = 200_000
MAX_INTERIM_NOISE_ROWS = 10_000
MAX_DIAGNOSED_ROWS = 2000
MAX_PRIOR_ROWS = 500
MIN_NOISE_FOR_RATES = 1e-6  # the rounding error of a float32 prediction


def assemble_model(ensemble: EnsembleTrainer) -> Model:
    """Return the final model of a trained `ensemble`."""
    trainers = ensemble.select_best_restarts()
    selection = ensemble.get_selection()
    folds = selection.member_folds if selection else ensemble.held_out.build_folds(trainers)
    for trainer, (member, _, _) in zip(trainers, folds, strict=True):
        shared_noise = folds[0].member.noise
        if not selection or member.candidate in selection.weights:
            _log_head_warning(member, trainer.train)
        if trainer.config.regularizer.uses_evidence:
            _add_posterior(member, trainer, ensemble.config.model.small_sample_correction)
        elif shared_noise is not None and not trainer.validation:  # an estimate would require additional fits
            member.noise = shared_noise if member.head.needs_noise else None
        elif member.head.needs_noise:
            member.noise = _estimate_member_noise(member, trainer, ensemble)
    model = _build_calibrated_model(ensemble, folds, selection)
    if ensemble.refit_trainers:
        for member, refit in zip(model.members, ensemble.refit_trainers, strict=True):
            member.load_weights(refit.trainer.get_best_weights())
        model = replace(model)  # without the cached predictors, whose tapes read the replaced buffers
    if ensemble.config.model.distance_aware:
        rows = ensemble.refit_trainers[0].train if ensemble.refit_trainers else ensemble.splits.train
        model.training_range = _fit_training_range(model, rows)
        _exclude_constrained_features(model)
        if model.spec.prior_shrinkage:
            _exclude_date_features(model)
            _fit_prior_logits(model, rows)
    return model


def assemble_interim_model(ensemble: EnsembleTrainer) -> Model | None:
    """Return the current best model of `ensemble` from its started, non-diverged members, or None if there are none."""
    trainers = [trainer for trainer in ensemble.select_best_restarts() if trainer.has_usable_weights]
    if portfolio := ensemble.config.model.portfolio:
        trainers = _select_screening_members(trainers, min(portfolio.screening_members, ensemble.config.model.ensemble))
    if not trainers:
        return None
    selection = ensemble.held_out.select_candidates(trainers) if portfolio else None
    folds = selection.member_folds if selection else ensemble.held_out.build_folds(trainers)
    for trainer, (member, _, _) in zip(trainers, folds, strict=True):
        if trainer.config.regularizer.uses_evidence:
            _add_posterior(member, trainer, ensemble.config.model.small_sample_correction)
        elif member.head.needs_noise:
            rows = trainer.validation or trainer.train
            sample = rows.take(np.arange(0, len(rows), ceil_div(len(rows), MAX_INTERIM_NOISE_ROWS)))
            residuals = iter_residuals(member.predict_encoded_means, sample, member.head.robust_noise)
            member.noise = estimate_held_out_noise(residuals)
    return _build_calibrated_model(ensemble, folds, selection)


def _select_screening_members(trainers: Sequence[MemberTrainer], screening_count: int) -> list[MemberTrainer]:
    """Return the screening members of those candidates of a portfolio that have all of them in `trainers`.

    If no candidate does, the members of the first fold are returned.
    """
    screening = [trainer for trainer in trainers if trainer.config.fold_index < screening_count]
    counts = Counter(trainer.config.candidate for trainer in screening)
    first_fold = [trainer for trainer in screening if trainer.config.fold_index == 0]
    return [trainer for trainer in screening if counts[trainer.config.candidate] == screening_count] or first_fold


def _build_calibrated_model(
    ensemble: EnsembleTrainer, member_folds: Sequence[MemberFold], selection: PortfolioSelection | None
) -> Model:
    members = selection.weigh_members() if selection else [fold.member for fold in member_folds]
    model = Model(ensemble.splits.encoder, ensemble.config.model, members, ensemble.config.seed)
    _summarize_training_data(model, ensemble)
    validation = ensemble.splits.validation
    folds: Sequence[HeldOutFold] = member_folds
    if validation and ensemble.held_out.fold_indices:
        folds = [MemberFold(member, np.arange(len(validation))) for member in members]
    elif selection:
        folds = selection.cross_fit_folds()
    calibrate_model(model, ensemble.splits, folds if validation or ensemble.held_out.fold_indices else [])
    return model


def _summarize_training_data(model: Model, ensemble: EnsembleTrainer) -> None:
    """Set the reference and the input summary of `model`, concurrently for a large table in memory."""
    splits = ensemble.splits
    get_reference = partial(summarize_training_rows, model.encoder, splits.train)
    is_large = isinstance(splits.train, ArrayDataset) and splits.train.numeric.size >= MIN_CONCURRENT_SUMMARY_VALUES
    with ThreadPool(1) as pool:
        future = pool.submit(get_reference) if is_large and ensemble.config.threads > 1 else None
        model.input_summary = splits.refit_summary if model.spec.refit else splits.train_summary
        model.reference = future.result() if future else get_reference()


def _fit_training_range(model: Model, rows: Dataset) -> TrainingRange | None:
    """Return the range of the numeric features of a table's training `rows`, or None if there are no such features."""
    input_spec = model.encoder.input_spec
    if model.encoder.schema.shape or not input_spec.shape[0]:
        return None
    training_range = TrainingRange.from_dataset(rows, input_spec)
    member = model.primary_member
    indices = [index for index, head in enumerate(member.head.target_heads) if head.supports_linear_path]
    if not indices:
        return training_range

    def predict_in_noise_units(probes: ArrayDataset) -> Array:
        marginals: Any = member.predict_distribution(probes).get_marginals()
        noise = np.ones(len(marginals)) if member.noise is None else member.noise.copy()
        for index in indices:
            if not member.head.target_heads[index].needs_noise:
                noise[index] = marginals[index].get_encoded_moments()[1].mean()
        noise = np.maximum(noise * model.calibration_factor, MIN_NOISE_FOR_RATES)
        return np.hstack([marginals[index].encoded_mean / noise[index] for index in indices])

    expand = np.asarray if input_spec.outlier_limits is None else expand_features
    return training_range.fit_rates(rows, predict_in_noise_units, expand)


def _exclude_constrained_features(model: Model) -> None:
    """Ignore the distance in the columns of `model.monotone`, if a lower confidence would change the prediction."""
    if model.spec.monotone and model.training_range:
        logits = [member.head.get_monotone_logits() for member in model.members]
        if not all(roles and roles.ignores_calibration for roles in logits):
            indices = model.encoder.input_spec.number_indices
            model.training_range.rates[[indices[name] for name in model.spec.monotone]] = 0


def _exclude_date_features(model: Model) -> None:
    """Ignore the distance in the cycles of dates, and in their trends if all targets are categorical.

    A cycle is bounded, so a narrow training range exaggerates its distance. New rows are later than the training rows,
    and softening all of their probabilities would invalidate the decision threshold.
    """
    if model.training_range:
        schema = model.encoder.schema
        has_only_classes = all(head.class_labels for head in model.head.target_heads)
        is_date = [column.kind == "date" for column in schema.columns for _ in column.cyclic_mask]
        model.training_range.rates[np.flatnonzero(is_date if has_only_classes else schema.cyclic_mask)] = 0


def _fit_prior_logits(model: Model, rows: Dataset) -> None:
    """Store the mean predicted probabilities of `rows`. Unlike the class frequencies, they reflect class weights."""
    has_classes = any(head.class_labels for head in model.head.target_heads)
    if model.training_range and has_classes and model.head.is_probabilistic:
        prior_logits = model.predict_distribution(sample_dataset(rows, MAX_PRIOR_ROWS)).compute_prior_logits()
        model.training_range = model.training_range._replace(prior_logits=prior_logits)


def _add_posterior(member: Member, trainer: MemberTrainer, uses_student_t: bool) -> None:
    """Fit the posterior of `member`. `uses_student_t` widens its intervals for the uncertainty of the noise."""
    from nntrain.uncertainty.laplace.evidence import Evidence
    from nntrain.uncertainty.laplace.linearization import Linearization
    from nntrain.uncertainty.laplace.priors import Priors

    network = member.network
    loss = trainer.config.build_loss(network, trainer.train)
    linearization = Linearization(network, trainer.train, loss, member.threads)
    priors = Priors.from_network(network, trainer.config.regularizer.relevance)
    posterior = Evidence(linearization, priors).fit_posterior()
    member.posterior = posterior
    if member.head.needs_noise:
        factor = compute_student_t_factor(posterior.residual_degrees_of_freedom) if uses_student_t else 1.0
        member.noise = factor * posterior.precisions.noise**-0.5
        posterior.covariance = posterior.covariance.scale_by(factor**2)


def _log_head_warning(member: Member, train: Dataset) -> None:
    def compute_sample_logits() -> Array:
        chunk = next(train.iter_chunks())
        return member.predict_logits(chunk.take(np.arange(0, len(chunk), ceil_div(len(chunk), MAX_DIAGNOSED_ROWS))))

    if warning := member.head.diagnose_logits(compute_sample_logits):
        log.warning(warning)


def _estimate_member_noise(member: Member, trainer: MemberTrainer, ensemble: EnsembleTrainer) -> Array:
    """Return the (targets,) residual standard deviations of `member`. Without validation rows, this may refit."""
    config = replace(trainer.config, threads=ensemble.config.threads)
    refit = None
    folds: list[Fold] = []
    if all(spec.allows_noise_refits for spec in config.architecture.head_specs):
        refit = partial(_train_noise_network, config, ensemble.splits.encoder, trainer.initial_weights)
        if not trainer.validation:
            folds = _make_dependent_row_folds(ensemble.splits.split_keys, config.seed)
    return estimate_noise(
        member.predict_encoded_means,
        trainer.train,
        trainer.validation,
        member.network.parameter_count,
        refit,
        config.seed,
        folds,
        member.head.robust_noise,
    )


def _make_dependent_row_folds(keys: SplitKeys, seed: int) -> list[Fold]:
    """Return the folds for noise estimation, split by `keys.units`.

    The list is empty if the rows are independent or cannot be split.
    """
    distinct_count = 0 if keys.units is None else len(np.unique(keys.units))
    for fold_count in range(min(MAX_NOISE_FOLDS, distinct_count), 1, -1):
        with suppress(ConfigError):  # many rows with the same timestamp can leave a fold empty
            # The earliest folds of a time series train on so few rows that they would overestimate the noise.
            max_used = fold_count if keys.times is None else fold_count // 2
            used_count = min(max_used, math.ceil(MIN_HELD_OUT_ROWS * fold_count / distinct_count))
            return make_folds(keys, fold_count, seed)[-used_count:]
    return []


def _train_noise_network(
    config: MemberConfig, encoder: Encoder, initial_weights: Weights | None, train: Dataset
) -> MeanPredictor:
    trainer = MemberTrainer(0, config, encoder, train, None, initial_weights)
    for _ in trainer.iter_steps(lambda row: None):
        pass
    return Member(config.architecture, trainer.copy_best_network(), threads=config.threads).predict_encoded_means
