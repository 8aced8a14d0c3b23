"""The section on feature importance."""

from typing import Any, NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.formatting import format_number
from nntrain.inspection.feature_importance import FeatureImportance, compute_feature_importance
from nntrain.model.model import Model
from nntrain.report.markup import Section, format_count, render_bar, render_figure, render_table, render_user_text
from nntrain.report.report_data import ReportData

MAX_LISTED_FEATURES = 20
MAX_LOGITS = 1000  # of all members. Mutually exclusive classes have no limit, because their Jacobian is sketched


class FeatureRanking(NamedTuple):
    importances: list[FeatureImportance]  # in the order of the input columns or pixels
    order: list[int]  # indices into `importances`, by decreasing effect
    rows_description: str

    @property
    def effects(self) -> Array:
        return np.nan_to_num([importance.effect for importance in self.importances], posinf=0)


def rank_features(data: ReportData, model: Model) -> FeatureRanking | None:
    """Rank the inputs of `model` on `data.evaluation_sample`. Return None if there is no sample or only one input."""
    sample = data.evaluation_sample
    if sample is None or not model.head.is_probabilistic:  # a hard decision has no derivative
        return None
    if len(model.encoder.columns) == 1 and not model.encoder.schema.shape:
        return None
    if model.logit_count > MAX_LOGITS and not model.head.class_labels:
        data.notices.append(
            f"Feature importance is omitted: the model has more than {MAX_LOGITS:,} logits; use nntrain inspect."
        )
        return None
    importances, row_count = compute_feature_importance(model, sample.dataset)
    order = sorted(range(len(importances)), key=lambda index: -importances[index].effect)
    return FeatureRanking(importances, order, sample.describe_rows(row_count))


def build_importance_section(model: Model, ranking: FeatureRanking | None) -> Section | None:
    """Build the section with the `ranking` of tabular inputs. `build_features_section` shows pixel importance."""
    schema = model.encoder.schema
    if ranking is None or not ranking.effects.any() or (schema.shape and not schema.has_mixed_inputs):
        return None
    listed = [ranking.importances[index] for index in ranking.order[:MAX_LISTED_FEATURES]]
    max_effect = ranking.effects.max()
    header = ["", "", "effect"]
    rows = [
        [render_user_text(feature.name, 28), render_bar(feature.effect / max_effect), format_number(feature.effect)]
        for feature in listed
    ]
    report = model.head.report
    caption: list[Any] = [
        f"The effect is the standard deviation of the prediction when only this input varies, {report.output_unit}."
    ]
    if any(feature.slope is not None for feature in listed):
        header.append("slope")
        for row, feature in zip(rows, listed, strict=True):
            row.append(_format_mean_derivative(feature.slope))
        labels = report.target_labels
        output = ["the probability of ", render_user_text(labels[0][1])] if labels else "the prediction"
        caption += [" The slope is the mean change in ", output, " per unit of the input."]
    caption.append(" This describes the model, and does not imply causation.")
    title = None
    if len(listed) < len(ranking.order):
        title = f"The {len(listed)} most important of {format_count(len(ranking.order), 'input')}"
    figure = render_figure(title, caption, render_table(header, rows, text_column_count=2, css_class="bars"))
    return Section("Feature importance", f"Measured on {ranking.rows_description}.", figure)


def _format_mean_derivative(slope: float | None) -> str:
    if slope is None:
        return ""
    return f"+{format_number(slope)}" if slope > 0 else format_number(slope)
