"""The `compare` command: the settings and metrics of several runs in one table."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import RUN_HELP, JsonOption
from nntrain.cli.scores import format_setting
from nntrain.errors import ConfigError
from nntrain.formatting import format_number

if TYPE_CHECKING:
    from nntrain.search.comparison import Comparison, RunSummary

type _Row = list[Any]
type _Split = Literal["train", "validation", "test", "cv"]

_COUNT_KEYS: tuple[Literal["parameters", "epochs", "best_epoch"], ...] = ("parameters", "epochs", "best_epoch")


def run_command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN RUN ...", help=f"{RUN_HELP} It may also be a cv or sweep directory.")
    ],
    json: JsonOption = False,
) -> None:
    """Compare the metrics of runs, and show the settings that differ."""
    from nntrain.search.comparison import compare_runs

    if len(runs) < 2:
        raise ConfigError(
            f"compare requires at least 2 runs, but got only {runs[0]}",
            hint="pass another run, as in `nntrain compare runs/first runs/second`",
        )
    comparison = compare_runs(runs)
    if json:
        terminal.print_json(comparison)
        return
    if not comparison["differing"]:
        terminal.logger.info("These runs have the same settings.")
    terminal.print_result(_format_comparison_table(comparison), has_heading=True)


def _format_comparison_table(comparison: Comparison) -> str:
    from nntrain.search.comparison import HELD_OUT_SPLITS

    runs = comparison["runs"]
    setting_rows = [[key, *(format_setting(run["settings"][key]) for run in runs)] for key in comparison["differing"]]
    metric_sections = [_build_metric_rows(runs, split) for split in HELD_OUT_SPLITS]
    if not any(metric_sections):
        metric_sections = [_build_metric_rows(runs, "train")]
    header = ["", *(run["run"] for run in runs)]
    rows: list[_Row] = []
    for section in (setting_rows, _build_training_rows(runs), *metric_sections):
        if section and rows:
            rows.append([""] * len(header))
        rows.extend(section)
    return terminal.format_table([header, *rows])


def _build_training_rows(runs: Sequence[RunSummary]) -> list[_Row]:
    """Return a row for each of `_COUNT_KEYS` that any of `runs` defines, and a status row if any is unfinished."""
    rows: list[_Row] = [[key, *(run[key] for run in runs)] for key in _COUNT_KEYS if any(run[key] for run in runs)]
    if any(run["status"] != "finished" for run in runs):
        rows.append(["status", *(run["status"] for run in runs)])
    return rows


def _build_metric_rows(runs: Sequence[RunSummary], split: _Split) -> list[_Row]:
    from nntrain.metrics.base import flatten_metrics

    names = dict.fromkeys(name for run in runs for name in flatten_metrics(run[split] or {}))
    return [[f"{split} {name}", *(_get_metric_cell(run, split, name) for run in runs)] for name in names]


def _get_metric_cell(run: RunSummary, split: _Split, name: str) -> Any:
    """Return the metric `name` of `run` on `split`, formatted with its standard error if it has one."""
    from nntrain.metrics.base import flatten_metrics, split_metric_name

    value = flatten_metrics(run[split] or {}).get(name)
    standard_error = flatten_metrics(run["cv_standard_error"] or {}).get(name) if split == "cv" else None
    if standard_error is None or split_metric_name(name)[1] == "rows":
        return value
    return f"{format_number(value)} ± {format_number(standard_error)}"
