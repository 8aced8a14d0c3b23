"""The `nntrain eval` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import (
    DATA_HELP,
    RUN_HELP,
    JsonOption,
    ThresholdOption,
    parse_read_overrides,
    split_arguments,
)
from nntrain.cli.requirements import Requirement, enforce_requirements, split_conditions
from nntrain.cli.scores import MAX_LISTED_TARGETS, format_confusion_matrix, format_decision_rule, format_metrics_table

if TYPE_CHECKING:
    from nntrain.model.model import Model
    from nntrain.stored_format import Metrics


def run_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN DATA data.KEY=VALUE", help=f"{RUN_HELP} {DATA_HELP}", show_default=False),
    ] = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option(
            "--require", metavar="CONDITION", help="Exit with code 1 unless each condition holds: 'accuracy>=0.9'."
        ),
    ] = None,
    segment_column: Annotated[
        str | None, typer.Option("--by", metavar="COLUMN", help="Add the metrics of each segment of this column.")
    ] = None,
    threshold: ThresholdOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a model on DATA, or on the test or validation split of its run."""
    from nntrain.config.loading import DEFAULT_CONFIG_PATH
    from nntrain.metrics.base import flatten_metrics
    from nntrain.runs.load import load_run

    conditions, arguments = split_conditions(conditions, arguments)
    (run, data), overrides = split_arguments(arguments, "RUN", "DATA")
    read_options = parse_read_overrides(overrides)
    run_path = Path(run or DEFAULT_CONFIG_PATH)
    model = load_run(run_path)
    row_counts = [f"{target}.rows" for target in model.targets.names] if len(model.targets.names) > 1 else []
    metric_names = ["rows", *model.head.scalar_metric_names, *row_counts]
    requirements = [Requirement.from_text(condition, metric_names) for condition in conditions]
    if data is None:
        title, metrics = _evaluate_held_out_split(model, run_path, read_options, threshold, segment_column)
    else:
        title = "standard input" if data == "-" else Path(data).name
        metrics = model.evaluate(data, threshold=threshold, by=segment_column, **read_options)
    if decision_rule := format_decision_rule(model.with_threshold(threshold)):
        terminal.logger.info(decision_rule)
    if as_json:
        terminal.print_json(metrics)
    else:
        terminal.print_result(format_metrics_table({title: metrics}), has_heading=True)
        _print_confusion_matrices(model, metrics)
        if segment_column is not None:
            from nntrain.cli.segments import print_segment_tables

            print_segment_tables(model, metrics, segment_column)
    if warning := model.head.diagnose_metrics(metrics, f"all {metrics['rows']:,} rows"):
        terminal.logger.warning(warning)
    enforce_requirements(requirements, flatten_metrics(metrics))


def _print_confusion_matrices(model: Model, metrics: Metrics) -> None:
    """Print the confusion matrix of each categorical target of `model` that has its own head."""
    heads = model.head.independent_heads
    for head in heads[:MAX_LISTED_TARGETS]:
        target = head.targets.names[0]
        head_metrics = metrics["targets"][target] if len(heads) > 1 else metrics
        if head.class_labels and head_metrics["confusion"]:
            prefix = f"{target}: " if len(heads) > 1 else ""
            terminal.print_result("\n" + format_confusion_matrix(head_metrics["confusion"], head.class_labels, prefix))


def _evaluate_held_out_split(
    model: Model, run_path: Path, read_options: dict[str, Any], threshold: float | None, segment_column: str | None
) -> tuple[str, Metrics]:
    """Return the name and the metrics of the held-out split of `model`, and log how the metrics were computed."""
    from nntrain.runs.evaluation import evaluate_held_out
    from nntrain.runs.load import ESTIMATED_METRICS_NOTE

    split_name, metrics, is_unseen = evaluate_held_out(model, read_options, threshold, segment_column)
    message = f"Evaluated the {split_name} rows of {model.run or run_path}"
    if is_unseen:
        terminal.logger.info(f"{message}, with the predictions of networks that were not fitted to them")
    else:
        terminal.logger.info(message)
    if metrics is model.validation_metrics:
        if model.has_estimated_metrics:
            terminal.logger.warning(ESTIMATED_METRICS_NOTE)
    elif split_name == "validation" and threshold is None and model.spec.threshold_objective:
        terminal.logger.info("The threshold was chosen on these rows, so its metrics are optimistically biased.")
    return split_name, metrics
