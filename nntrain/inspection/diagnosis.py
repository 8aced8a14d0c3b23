"""Combines a run's config, metrics and history into a bias-variance diagnosis with recommendations."""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypedDict

from nntrain.config.config import Config
from nntrain.inspection.bias_variance import Diagnosis, Verdict
from nntrain.inspection.learning_curves import LearningCurve, extract_learning_curves, is_true_for_majority
from nntrain.inspection.recommendations import (
    CROSS_VALIDATION,
    MORE_ROWS,
    Recommendation,
    RecommendationJson,
    Recommender,
)
from nntrain.model.model import Model

MAX_RECOMMENDATIONS = 4
MAX_STABLE_ERROR_RATIO = 1.1  # of the training error to the baseline's. A higher ratio indicates instability
MAX_FITTED_ERROR_RATIO = 0.9  # a higher ratio indicates that the network is barely better than the baseline


class DiagnosisJson(TypedDict):
    """The value of `diagnosis` in metrics.json."""

    verdict: Verdict
    headline: str
    comparison: str
    measure: str
    errors: dict[str, float]
    advice: list[RecommendationJson]


class DiagnosisResult(NamedTuple):
    diagnosis: Diagnosis
    recommendations: list[Recommendation]

    def to_json(self) -> DiagnosisJson:
        return {
            "verdict": self.diagnosis.verdict,
            "headline": self.diagnosis.format_headline(),
            "comparison": self.diagnosis.format_comparison(),
            "measure": self.diagnosis.measure.name,
            "errors": self.diagnosis.get_errors(),
            "advice": [recommendation.to_json() for recommendation in self.recommendations],
        }


def diagnose_fit(
    config: Config, model: Model, run_metrics: Mapping[str, Any], history: Mapping[str, Any]
) -> DiagnosisResult | None:
    """Return the diagnosis of `model`, or None if an error is undefined or the target is constant.

    `run_metrics` has the keys train, validation and baseline. Test metrics are ignored, because following a
    recommendation is model selection.
    """
    best_error = config.diagnosis.best_error if config.diagnosis else None
    measure = model.head.choose_error_measure(run_metrics["baseline"], best_error is not None)
    train_error = measure.get_error(run_metrics["train"])
    baseline_error = measure.get_error(run_metrics["baseline"])
    if train_error is None or baseline_error is None:
        return None
    train_error = measure.to_additive_scale(train_error)
    baseline_error = measure.to_additive_scale(baseline_error)
    outperforms_baseline = train_error < MAX_FITTED_ERROR_RATIO * baseline_error
    is_worse_than_baseline = train_error > MAX_STABLE_ERROR_RATIO * baseline_error

    curves = extract_learning_curves(history, measure.name)
    has_early_minimum = has_overfitted = False
    if config.early_stopping is not None and run_metrics["validation"]:
        patience = config.early_stopping.patience
        has_early_minimum = is_true_for_majority(curves, partial(LearningCurve.has_early_minimum, patience=patience))
        has_overfitted = is_true_for_majority(curves, LearningCurve.has_overfitted)
    recommender = _choose_recommender_class(config)(
        config,
        run_metrics["train"]["rows"],
        model.encoder.schema.shape,
        model.head.is_probabilistic,
        is_unstable=is_true_for_majority(curves, LearningCurve.is_unstable) or is_worse_than_baseline,
        is_still_decreasing=is_true_for_majority(curves, LearningCurve.is_still_decreasing) and not has_early_minimum,
        has_degraded=is_true_for_majority(curves, LearningCurve.has_degraded),
    )
    diagnosis = Diagnosis.from_metrics(
        measure,
        run_metrics,
        best_error,
        has_overfitted=has_overfitted,
        has_plateaued=has_early_minimum and outperforms_baseline and recommender.has_sufficient_capacity(),
        has_excess_capacity=outperforms_baseline and _has_excess_capacity(model),
    )
    return DiagnosisResult(diagnosis, _select_recommendations(diagnosis, recommender)) if diagnosis else None


def _choose_recommender_class(config: Config) -> type[Recommender]:
    if config.model.portfolio:
        from nntrain.inspection.portfolio_recommendations import PortfolioRecommender

        return PortfolioRecommender
    if not config.model.backbone_source:
        return Recommender
    from nntrain.inspection.backbone_recommendations import BackboneRecommender

    return BackboneRecommender


def _has_excess_capacity(model: Model) -> bool:
    """Return whether less than half of the parameters of `model.primary_member` are effective parameters."""
    posterior = model.primary_member.posterior
    return posterior is not None and bool(posterior.gammas.mean() < 0.5)


def _select_recommendations(diagnosis: Diagnosis, recommender: Recommender) -> list[Recommendation]:
    """Return at most `MAX_RECOMMENDATIONS` recommendations, in order of expected benefit.

    Recommendations for bias precede those for variance, unless the bias may be noise. Bias is not noise if
    `diagnosis.best_error` is set, or while the training loss is still decreasing.
    """
    if diagnosis.verdict == "unclear":
        if diagnosis.has_excess_capacity:
            return []
        return [MORE_ROWS if recommender.config.model.bagging else CROSS_VALIDATION]
    max_count = MAX_RECOMMENDATIONS // 2 if diagnosis.verdict == "both" else MAX_RECOMMENDATIONS
    bias_recommendations = []
    variance_recommendations = []
    if diagnosis.has_high_bias:
        bias_recommendations = list(islice(recommender.iter_bias_recommendations(), max_count))
    if diagnosis.has_high_variance:
        variance_recommendations = list(islice(recommender.iter_variance_recommendations(), max_count))
    is_undertrained = (
        recommender.is_still_decreasing and not recommender.has_degraded and diagnosis.bias > diagnosis.variance
    )
    if diagnosis.best_error is not None or is_undertrained:
        return bias_recommendations + variance_recommendations
    return variance_recommendations + bias_recommendations
