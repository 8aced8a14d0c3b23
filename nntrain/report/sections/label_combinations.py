"""The section on the joint distribution of several labels, for a mixture of Bernoullis."""

from typing import Any

import numpy as np

from nntrain.model.model import Model
from nntrain.report.markup import Section, format_count, render_figure, render_table, render_user_text
from nntrain.report.report_data import ReportData

MAX_COMBINATIONS = 8
MAX_LABELS = 12


def build_label_combinations_section(data: ReportData, model: Model) -> Section | None:
    """Compare the observed frequencies of label combinations with their joint and independent probabilities."""
    sample = data.evaluation_sample
    if sample is None:
        return None
    names = model.targets.names[:MAX_LABELS]
    labels = sample.encoded_targets[:, : len(names)]
    rows = np.flatnonzero(~np.isnan(labels).any(1) & (sample.weights > 0))
    if not len(rows):
        return None
    distribution = sample.distribution.take(rows)
    fractions = sample.weights[rows] / sample.weights[rows].sum()
    combinations, indices = np.unique(labels[rows], axis=0, return_inverse=True)
    frequencies = np.bincount(indices.ravel(), fractions)
    table: list[list[Any]] = []
    for index in np.argsort(-frequencies, kind="stable")[:MAX_COMBINATIONS]:
        encoded = np.full((len(rows), len(model.targets.names)), np.nan)  # the other labels are marginalized out
        encoded[:, : len(names)] = combinations[index]
        joint = distribution.compute_log_density(encoded)
        marginals = distribution.iter_observed_targets(encoded)
        independent = sum(marginal.compute_log_density(values) for _, marginal, values in marginals if len(values))
        pairs = zip(model.head.report.target_labels, combinations[index].astype(int), strict=False)
        cells = [render_user_text(classes[class_index], 12) for classes, class_index in pairs]
        probabilities = frequencies[index], fractions @ np.exp(joint), fractions @ np.exp(independent)
        table.append([*cells, *(f"{probability:.1%}" for probability in probabilities)])
    header = [*(render_user_text(name, 12) for name in names), "observed", "predicted", "if independent"]
    caption = (
        "The most frequent combinations. The mixture predicts them jointly; the last column multiplies the "
        "probabilities of the single labels instead."
    )
    subtitle = f"{format_count(len(rows), 'row')} with all of these labels, among {sample.describe_predictions()}."
    figure = render_figure(None, caption, render_table(header, table, text_column_count=len(names)))
    return Section("Label combinations", subtitle, figure)
