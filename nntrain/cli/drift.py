"""The `nntrain drift` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import DATA_HELP, RUN_HELP, JsonOption, ReadOverrides, parse_read_overrides
from nntrain.cli.requirements import Requirement, enforce_requirements, split_conditions

if TYPE_CHECKING:
    from nntrain.preprocessing.drift.report import ColumnDrift, DriftReport

OVERALL_KEYS = ("rows", "max_psi", "max_new_fraction", "max_missing_increase")
COLUMN_KEYS = ("psi", "missing_fraction", "new_fraction", "out_of_range_fraction")
MAX_LISTED_COLUMNS = 40
MAX_LISTED_CATEGORIES = 3
MIN_DESCRIBED_PSI = 0.05
MIN_MISSING_CHANGE = 0.05  # a smaller one is described only if training had no missing value


def run_command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=RUN_HELP)],
    data: Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)],
    overrides: ReadOverrides = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option(
            "--require", metavar="CONDITION", help="Exit with code 1 unless each condition holds: 'max_psi<0.25'."
        ),
    ] = None,
    ignored_names: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="COLUMN", help="Do not compare one or more input columns.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the inputs in DATA with the training data, and list the columns that shifted most."""
    from nntrain.runs.load import load_run

    conditions, overrides = split_conditions(conditions, overrides)
    if ignored_names:  # in `--ignore a b`, b is parsed as a positional argument
        ignored_names = [*ignored_names, *(argument for argument in overrides if not argument.startswith("data."))]
        overrides = [argument for argument in overrides if argument.startswith("data.")]
    report = load_run(run).measure_drift(data, ignore=ignored_names or (), **parse_read_overrides(overrides))
    values = _flatten_report(report)
    requirements = [Requirement.from_text(condition, values) for condition in conditions]
    if as_json:
        terminal.print_json(report)
    else:
        _print_report(report)
    enforce_requirements(requirements, values)


def _flatten_report(report: DriftReport) -> dict[str, object]:
    """Return the values of `report` that `--require` accepts, by name."""
    overall = {key: value for key, value in report.items() if key in OVERALL_KEYS}
    return overall | {
        f"{name}.{key}": value
        for name, column in report["columns"].items()
        for key, value in column.items()
        if key in COLUMN_KEYS
    }


def _print_report(report: DriftReport) -> None:
    from nntrain.preprocessing.drift.psi import SHIFT_THRESHOLD

    columns = report["columns"]
    listed = list(columns.items())[:MAX_LISTED_COLUMNS]
    rows = [[name, column["type"], f"{column['psi']:.3f}", _describe_changes(column)] for name, column in listed]
    terminal.print_result(terminal.format_table([["column", "type", "psi", "changes"], *rows], 4), has_heading=True)
    if len(columns) > len(listed):
        terminal.print_result(f"and {len(columns) - len(listed):,} more columns, which --json lists")
    shifted_count = sum(column["psi"] >= SHIFT_THRESHOLD for column in columns.values())
    terminal.print_result(
        f"\n{shifted_count:,} of {len(columns):,} columns have a PSI of at least {SHIFT_THRESHOLD} in "
        f"{report['rows']:,} rows; max_psi is {report['max_psi']:.3f}"
    )


def _describe_changes(column: ColumnDrift) -> str:
    from nntrain.io.table import format_names, quote_text
    from nntrain.preprocessing.drift.shifts import describe_medians

    changes = []
    if new_fraction := column.get("new_fraction"):
        expected = column["expected_new_fraction"]
        expected_text = f" ({_format_percent(expected)} expected)" if expected else ""
        labels = format_names(list(column["new_categories"])[:MAX_LISTED_CATEGORIES])
        changes.append(f"{_format_percent(new_fraction)} new{expected_text}, such as {labels}")
    before, after = column["training_missing_fraction"], column["missing_fraction"]
    if (after and not before) or abs(after - before) >= MIN_MISSING_CHANGE:
        changes.append(f"missing {_format_percent(before)} -> {_format_percent(after)}")
    if column["psi"] >= MIN_DESCRIBED_PSI or column["is_time"]:
        if "median" in column:
            changes.append(describe_medians(column["statistic"], column["training_median"], column["median"]))
        elif (change := column.get("largest_change")) is None:
            changes.append(column["statistic"])
        elif change["category"]:
            fractions = map(_format_percent, (change["training_fraction"], change["fraction"]))
            changes.append(f"{quote_text(change['category'])} {' -> '.join(fractions)}")
    if out_of_range_fraction := column.get("out_of_range_fraction"):
        changes.append(f"{_format_percent(out_of_range_fraction)} far outside the training range")
    if column["is_time"]:
        changes.append("data.time, which is expected to advance")
    return "; ".join(changes)


def _format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 or not fraction else f"{100 * fraction:.2g}%"
