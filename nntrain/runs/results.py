"""The metrics of a finished fit, and the warnings about them."""

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.config.data_splits import DataSplits
from nntrain.data.disk_dataset import concatenate_datasets, get_file_row_indices
from nntrain.data.splits import make_bagging_folds
from nntrain.dataset import find_unique, iter_weighted_targets
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.heads.base import Head
from nntrain.inspection.bias_variance import get_baseline_metrics
from nntrain.inspection.diagnosis import diagnose_fit
from nntrain.inspection.evidence_summary import summarize_evidence
from nntrain.metrics.base import HIGHER_IS_BETTER, TARGETS
from nntrain.model.model import Model
from nntrain.rng import sample_indices
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.runs.plan import FitPlan

SPLIT_NAMES = ("train", "validation", "test")
MAX_ERROR_RATIO = 0.999  # of a model that outperforms the baseline


def compute_run_metrics(plan: FitPlan, model: Model, history: Mapping[str, list[float]]) -> dict[str, Any]:
    """Return the keys of metrics.json that describe `model`: its metrics, the baseline's, and the diagnosis."""
    cutoffs = plan.config.settings.training.cutoffs
    results: dict[str, Any] = compute_split_metrics(model, plan.splits, cutoffs.scored_rows if cutoffs else None)
    if evidence := summarize_evidence(model):
        results["evidence"] = evidence
    results |= summarize_decision_rule(model)
    results |= compute_baselines(model, plan.splits)
    diagnosis = diagnose_fit(plan.config.settings, model, results, history)
    return results | {"diagnosis": diagnosis.to_json() if diagnosis else None}


def summarize_decision_rule(model: Model) -> dict[str, Any]:
    """Return the keys of metrics.json for the positive class and the threshold of `model`, where they apply."""
    summary: dict[str, Any] = {}
    if positive_classes := model.head.positive_classes:
        names = model.targets.names
        summary["positive_class"] = positive_classes if len(names) > 1 else positive_classes[names[0]]
        summary["threshold"] = model.threshold
    if (objective := model.spec.threshold_objective) and objective[1] is not None:
        summary["threshold_shortfall"] = model.threshold_shortfall
    return summary


def compute_split_metrics(
    model: Model, splits: DataSplits, max_train_rows: int | None = None
) -> dict[str, Metrics | None]:
    """Return the metrics of `model` on each of `splits`, or None for a split without rows.

    With `max_train_rows`, the train metrics are those of a sample of the training split.
    """
    chunks = {name: dataset.iter_chunks() for name, dataset in splits.datasets.items()}
    if model.spec.refit and "validation" in chunks:
        chunks["train"] = chain(chunks["train"], chunks.pop("validation"))
    if max_train_rows:
        chunks["train"] = splits.train.take(sample_indices(len(splits.train), max_train_rows)).iter_chunks()
    if model.validation_metrics:
        chunks.pop("validation", None)
    computed = {name: model.compute_metrics(split_chunks) for name, split_chunks in chunks.items()}
    return dict.fromkeys(SPLIT_NAMES) | {"validation": model.validation_metrics} | computed


def compute_baselines(model: Model, splits: DataSplits) -> dict[str, Metrics]:
    """Return the metrics of the constant baseline, on the rows of the train and of the validation metrics."""
    train = splits.train
    validation = splits.validation
    fitted_rows = concatenate_datasets(train, validation) if model.spec.refit and validation else train
    baselines = {"baseline": model.head.compute_baseline_metrics(fitted_rows, fitted_rows)}
    if not validation and model.spec.folds:  # with fewer members than folds, some rows are never held out
        folds = make_bagging_folds(splits.split_keys, model.spec.ensemble, model.spec.folds, model.seed)
        validation = train.take(find_unique(np.concatenate(folds)))
    if validation:
        baselines["validation_baseline"] = model.head.compute_baseline_metrics(train, validation)
    return baselines


def collect_warnings(model: Model, splits: DataSplits) -> list[str]:
    """Return the warnings about `model.metrics`. A dominant outlier explains, and so replaces, the baseline warning."""
    warnings = [
        _get_outlier_warning(model, splits) or _get_baseline_warning(model, splits),
        get_threshold_warning(model) or get_run_class_warning(model),
    ]
    return [warning for warning in warnings if warning]


def get_threshold_warning(model: Model) -> str | None:
    """Return a warning if no threshold of the run of `model` reached the precision or recall in model.threshold."""
    shortfall = model.metrics.get("threshold_shortfall")
    if not shortfall or not model.spec.threshold_objective:
        return None
    metric, required = model.spec.threshold_objective
    return (
        f"model.threshold: the held-out rows do not confirm {metric} {required:g} at any threshold: {shortfall}. "
        "Lower the requirement, or add rows of the positive class or more informative inputs"
    )


def get_run_class_warning(model: Model) -> str | None:
    """Return a warning if `model` predicts one class for all validation rows or for all training rows of its run."""
    for split in ("validation", "train"):
        metrics = model.metrics.get(split)
        if metrics and (warning := model.head.diagnose_metrics(metrics, f"all {metrics['rows']:,} {split} rows")):
            return warning
    return None


def _get_outlier_warning(model: Model, splits: DataSplits) -> str | None:
    """Return a warning that names the first row of `splits` whose numeric target dominates the squared error."""
    if not model.head.density_dimension:
        return None
    is_numeric = [not head.class_labels for head in model.head.target_heads]
    for split, dataset in splits.datasets.items():
        start = 0
        for encoded, weights in iter_weighted_targets(dataset):
            medians = [
                np.median(values[~np.isnan(values)]) if not np.isnan(values).all() else 0 for values in encoded.T
            ]
            deviations = np.nan_to_num(encoded - medians) * is_numeric
            if len(outliers := np.flatnonzero(find_dominant_rows(deviations) & (weights > 0))):
                index = outliers[0]
                target = np.abs(deviations[index]).argmax()
                value = model.targets.decode(encoded[index])[target]
                return (
                    f"the target {model.targets.names[target]!r} has {len(outliers):,} outlier(s) that dominate rmse, "
                    f"r2 and nll, such as {value:.6g} in row {get_file_row_indices(dataset)[start + index] + 1} "
                    f"({split} split). If it is an error or a code for a missing value, correct or remove the row"
                )
            start += len(encoded)
    return None


def _get_baseline_warning(model: Model, splits: DataSplits) -> str | None:
    """Return a warning if `model.metrics`, or those of one of its heads, are no better than the baseline's.

    Test metrics are ignored, to prevent test set leakage into hyperparameter tuning.
    """
    split = "validation" if model.metrics["validation"] else "train"
    results = [model.metrics[split], model.metrics["train"], get_baseline_metrics(model.metrics)]
    heads = model.head.independent_heads
    if len(heads) == 1:
        return _get_head_baseline_warning(model.head, splits, split, *results)
    for name, head in zip(model.targets.names, heads, strict=True):
        if warning := _get_head_baseline_warning(head, splits, split, *(metrics[TARGETS][name] for metrics in results)):
            return f"for the target {name!r}, {warning}"
    return None


def _get_head_baseline_warning(
    head: Head, splits: DataSplits, split: str, metrics: Metrics, train_metrics: Metrics, baseline_metrics: Metrics
) -> str | None:
    metric = head.primary_metric
    value = metrics[metric]
    baseline = baseline_metrics[metric]
    if baseline is None:
        return None
    comparison = _compare_with_baseline(metric, value, baseline)
    if comparison is None:
        return None
    train_value = train_metrics[metric]
    if head.baseline_hint:
        hint = head.baseline_hint
    elif splits.spec.split == "time" and value is not None:
        hint = (
            "The split is by time, and the latest rows may differ from the earlier ones: add inputs such as "
            "earlier values of the target, or predict its change"
        )
    elif train_value is not None and train_value < baseline - 0.2 * abs(baseline):
        hint = "The model overfits the training rows: try early stopping, weight decay or a smaller network"
    else:
        hint = "Try a lower optimizer.learning_rate or more epochs, and check that the inputs predict the target"
    value_text = "is not finite" if value is None else f"{value:.4g}"
    return (
        f"this model is {comparison} always predicting {head.baseline_description}: "
        f"{split} {metric} {value_text}, against {baseline:.4g}. {hint}"
    )


def _compare_with_baseline(metric: str, value: float | None, baseline: float) -> str | None:
    """Return how the `value` of `metric` compares with `baseline`, or None if it is clearly better."""
    if value is None:
        return "worse than"
    if metric in HIGHER_IS_BETTER:
        return None if value > baseline else "no better than"
    if value > baseline:
        return "worse than"
    return None if value < MAX_ERROR_RATIO * baseline else "no better than"
