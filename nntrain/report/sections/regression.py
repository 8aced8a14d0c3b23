"""The section on numeric predictions: true against predicted values, residuals, and prediction interval coverage."""

from functools import partial
from typing import cast

import numpy as np
from markupsafe import Markup

from nntrain.distributions.numeric import NumericMixture
from nntrain.heads.report import RegressionReportSupport
from nntrain.model.model import Model
from nntrain.report.markup import Section, render_chart, render_grid, render_tag, render_user_text
from nntrain.report.plots.evaluation import plot_coverage, plot_residuals, plot_true_vs_predicted
from nntrain.report.plots.fits import compute_point_predictions, plot_row_densities
from nntrain.report.plots.style import THIRD_WIDTH_SIZE
from nntrain.report.report_data import ReportData, SplitSample

MAX_PLOTTED_TARGETS = 4
MAX_SCATTER_POINTS = 4000


def build_regression_section(data: ReportData, model: Model) -> Section | None:
    sample = data.evaluation_sample
    if sample is None:
        return None
    names = model.targets.names
    subtitle = sample.describe_predictions()
    if len(sample.dataset) > MAX_SCATTER_POINTS:
        subtitle += f"; the scatter plots show {MAX_SCATTER_POINTS:,} of them"
    if len(names) > MAX_PLOTTED_TARGETS:
        subtitle += f". The first {MAX_PLOTTED_TARGETS} of {len(names):,} targets"
    content: list[Markup | None] = []
    for target_index, name in enumerate(names[:MAX_PLOTTED_TARGETS]):
        if len(names) > 1:
            content.append(render_tag("h3", render_user_text(name), class_="subheading"))
        content.append(_render_target_charts(sample, target_index))
    return Section("Predictions", f"{subtitle}.{sample.optimistic_bias_note}", content)


def _render_target_charts(sample: SplitSample, target_index: int) -> Markup | None:
    distribution = cast(NumericMixture, sample.distribution)
    means = distribution.compute_mean()[:, target_index]
    finite_rows = np.flatnonzero(np.isfinite(means))
    if not len(finite_rows):
        return None
    point_count = min(len(finite_rows), MAX_SCATTER_POINTS)
    plotted_rows = finite_rows[np.linspace(0, len(finite_rows) - 1, point_count).astype(int)]
    scatter_arguments = {
        "predictions": compute_point_predictions(sample.model, distribution.take(plotted_rows))[:, target_index],
        "true_values": sample.true_values[plotted_rows, target_index],
        "target_name": sample.model.targets.names[target_index],
    }
    if sample.model.head.report.plots_density:
        title = "True vs. predicted mode"
        plot_densities = partial(
            plot_row_densities,
            distribution=distribution.take(finite_rows),
            true_values=sample.true_values[finite_rows, target_index],
            target_index=target_index,
        )
        caption = "Each column is one row's density, darkest at its peak. The point is its true value."
        second_chart = render_chart("Predictive densities", caption, plot_densities, THIRD_WIDTH_SIZE)
    else:
        title = "True vs. predicted"
        caption = "A trend indicates underfitting. A changing spread indicates non-constant noise."
        second_chart = render_chart(
            "Residuals", caption, partial(plot_residuals, **scatter_arguments), THIRD_WIDTH_SIZE
        )
    charts = [
        render_chart(
            title,
            "A perfect prediction lies on the dashed line.",
            partial(plot_true_vs_predicted, **scatter_arguments, is_log_scale=distribution.targets.log),
            THIRD_WIDTH_SIZE,
        ),
        second_chart,
    ]
    if cast(RegressionReportSupport, sample.model.head.report).has_cdf:
        pit_values = distribution.compute_pit(sample.encoded_targets)[:, target_index]
        coverage_chart = render_chart(
            "Prediction interval coverage",
            "Calibrated intervals stay near the gray band. Below it, they are too narrow.",
            partial(plot_coverage, pit_values=pit_values, weights=sample.weights),
            THIRD_WIDTH_SIZE,
        )
        charts.append(coverage_chart)
    return render_grid(charts, "three-columns")
