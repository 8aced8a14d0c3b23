"""The sections of a sweep's page. `results` is the contents of sweep.json."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from nntrain.config.yaml_io import dump_inline
from nntrain.formatting import format_duration
from nntrain.report.markup import Section, format_count, render_chart, render_grid, render_table, render_user_text
from nntrain.report.plots.curves import plot_hyperparameter_scores, plot_optimization_history
from nntrain.report.plots.style import HALF_WIDTH_SIZE, THIRD_WIDTH_SIZE
from nntrain.report.sections.metrics import MetricTile, format_metric, render_tiles

MAX_HYPERPARAMETERS = 11
MAX_LISTED_TRIALS = 12

type SweepResults = Mapping[str, Any]
type TrialResult = dict[str, Any]


def list_metadata(results: SweepResults) -> list[str]:
    """Return the header metadata of `results`: the counts of trials, unfinished trials by state, and swept keys."""
    state_counts = Counter(trial["state"] for trial in results["trials"])
    unfinished = [f"{count:,} {state}" for state, count in state_counts.items() if state != "finished"]
    hyperparameters = format_count(len(results["keys"]), "hyperparameter")
    return [format_count(state_counts.total(), "trial"), *unfinished, hyperparameters]


def render_score_tiles(results: SweepResults) -> Markup | None:
    ranked = _rank_trials(results)
    if not ranked:
        return None
    metric = results["metric"]
    tiles = []
    for rank_name, trial in {"best": ranked[0], "median": ranked[len(ranked) // 2], "worst": ranked[-1]}.items():
        note = f"trial {trial['trial']:,}, on validation rows"
        tiles.append(MetricTile(f"{rank_name} {metric}", format_metric(metric, trial["score"]), note))
    return render_tiles(tiles)


def build_hyperparameters_section(results: SweepResults) -> Section | None:
    """Plot the scores in `results` against each hyperparameter, and against the trial number."""
    ranked = _rank_trials(results)
    if not ranked:
        return None
    keys = results["keys"][:MAX_HYPERPARAMETERS]
    metric = results["metric"]
    higher_is_better = results["higher_is_better"]
    has_two_columns = len(keys) + 1 in (2, 4)  # the number of charts
    size = HALF_WIDTH_SIZE if has_two_columns else THIRD_WIDTH_SIZE
    unfinished = [trial | {"score": np.nan} for trial in results["trials"] if trial["state"] != "finished"]
    charts = [_render_hyperparameter_chart(key, ranked + unfinished, metric, size) for key in keys]
    trial_numbers, scores = np.array(sorted((trial["trial"], trial["score"]) for trial in ranked)).T
    plot_history = partial(
        plot_optimization_history,
        trial_numbers=trial_numbers,
        scores=scores,
        metric=metric,
        higher_is_better=higher_is_better,
    )
    charts.append(render_chart("Best score so far", None, plot_history, size))
    subtitle = f"Validation {metric}; {'higher' if higher_is_better else 'lower'} is better. The best trial is circled."
    if unfinished:
        subtitle += " Crosses are trials that did not finish."
    return Section(
        "Hyperparameters", subtitle, render_grid(charts, "two-columns" if has_two_columns else "three-columns")
    )


def build_trials_section(results: SweepResults) -> Section:
    """List the best trials in `results`, or the state of the first trials if none has finished."""
    ranked = _rank_trials(results)
    if not ranked:
        rows = [
            [trial["trial"], trial["state"], render_user_text(trial["message"] or "", 110)]
            for trial in results["trials"][:MAX_LISTED_TRIALS]
        ]
        return Section("Trials", "No trial has finished.", render_table(["trial", "", ""], rows, text_column_count=3))
    keys = results["keys"][:MAX_HYPERPARAMETERS]
    metric = results["metric"]
    rows = []
    for trial in ranked[:MAX_LISTED_TRIALS]:
        settings = trial["settings"]
        values = [render_user_text(_format_value(settings[key]), 40) if key in settings else "" for key in keys]
        score = format_metric(metric, trial["score"])
        rows.append([trial["trial"], score, trial["epochs"], format_duration(trial["seconds"]), *values])
    header = ["trial", metric, "epochs", "time", *(render_user_text(key, 30) for key in keys)]
    subtitle = "The best of many validation scores is optimistically biased. Evaluate the best trial on test rows."
    return Section("Best trials", subtitle, render_table(header, rows, text_column_count=0, css_class="shaded-after-4"))


def _rank_trials(results: SweepResults) -> list[TrialResult]:
    """Return the finished trials in `results`, best first. Ties are broken in favor of `results["best"]`."""
    finished = [trial for trial in results["trials"] if trial["state"] == "finished" and trial["score"] is not None]
    sign = -1 if results["higher_is_better"] else 1
    return sorted(finished, key=lambda trial: (sign * trial["score"], trial["trial"] != results["best"]))


def _render_hyperparameter_chart(
    key: str, ranked_trials: Sequence[TrialResult], metric: str, size: tuple[float, float]
) -> Markup | None:
    trials = [trial for trial in ranked_trials if key in trial["settings"]]
    if not trials:
        return None
    values = [trial["settings"][key] for trial in trials]
    if not all(type(value) in (int, float) for value in values):  # a bool is categorical
        values = [_format_value(value) for value in values]
    plot = partial(
        plot_hyperparameter_scores,
        values=values,
        scores=np.array([trial["score"] for trial in trials]),
        x_label=key.rpartition(".")[2],
        y_label=metric,
        best_index=0 if trials[0] is ranked_trials[0] else None,
    )
    return render_chart(render_user_text(key), None, plot, size)


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else dump_inline(value)
