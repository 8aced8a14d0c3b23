"""The output of `fit`: the summary before training, the result, and the dry run."""

import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from nntrain.cli import terminal
from nntrain.cli.column_summaries import format_column_summaries
from nntrain.cli.evidence import show_evidence
from nntrain.cli.loss_curve import render_loss_curve
from nntrain.cli.scores import format_decision_rule, format_metrics_table
from nntrain.config.model import ModelSpec
from nntrain.config.resolved import dump_settings
from nntrain.config.yaml_io import dump_yaml
from nntrain.formatting import format_duration, format_shape
from nntrain.inspection.recommendations import Recommendation
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.model import Model
from nntrain.network.network import LayerSummary, Network
from nntrain.runs.fit import FitResult
from nntrain.runs.history import read_history
from nntrain.runs.results import SPLIT_NAMES
from nntrain.runs.run_directory import RunDirectory
from nntrain.stored_format import CandidateSummary

MAX_LISTED_LAYERS = 3
DIAGNOSIS_WIDTH = 80
MIN_CURVE_WIDTH = 30
MAX_CURVE_WIDTH = 64
CURVE_MARGIN = 14  # terminal columns reserved for the y axis and its labels


def log_fit_summary(trainer: EnsembleTrainer) -> None:
    """Log the split sizes, the column types and the networks that `trainer` will train."""
    split_sizes = [f"{len(dataset):,} {name}" for name, dataset in trainer.splits.datasets.items()]
    terminal.logger.info(f"Rows: {', '.join(split_sizes)}")
    if trainer.config.model.bagging or trainer.splits.spec.has_held_out_fraction:
        terminal.logger.info(f"Split: {trainer.splits.description}")
    for line in format_column_summaries(trainer.splits.column_summaries):
        terminal.logger.info(f"  {line}")
    terminal.logger.info(_describe_networks(trainer))
    if trainer.network_count > 1 or trainer.config.model.bagging:
        terminal.logger.info(_describe_ensemble(trainer.config.model, trainer.config.model.ensemble))
    elif trainer.config.model.refit:
        terminal.logger.info("Refit: on all rows, after validation")
    if trainer.is_resumed:
        completed_epochs = min(member.trainer.epoch for member in trainer.member_trainers)
        terminal.logger.info(f"Resuming after epoch {completed_epochs:,}")


def _get_representative_network(trainer: EnsembleTrainer) -> Network | None:
    """Return the first member's network if all members of `trainer` have the same architecture, or else None."""
    first, *others = trainer.member_trainers
    if all(member.config.architecture == first.config.architecture for member in others):
        return first.network
    return None


def _describe_networks(trainer: EnsembleTrainer) -> str:
    network = _get_representative_network(trainer)
    if network is None:
        parameter_counts = [member.network.parameter_count for member in trainer.member_trainers]
        return f"Networks: different architectures, {min(parameter_counts):,} to {max(parameter_counts):,} parameters"
    titles = [f"{layer.title} [{format_shape(layer.shape)}]" for layer in network.summarize_layers()]
    layers_text = " > ".join(titles) if len(titles) <= MAX_LISTED_LAYERS else f"{len(titles)} layers"
    return f"Network: {layers_text}, {network.parameter_count:,} parameters"


def _describe_ensemble(spec: ModelSpec, member_count: int) -> str:
    clauses = ["1 member" if member_count == 1 else f"{member_count} members"]
    if spec.portfolio:
        clauses[0] += f" for each of the best of {len(spec.portfolio.candidates)} candidates"
    if spec.bagging:
        clauses.append(f"each holding out one of {spec.folds} folds for validation")
    if spec.restarts > 1:
        clauses.append(f"each the best of {spec.restarts} random restarts")
    if spec.refit:
        clauses.append("then refitted on all rows")
    return f"Ensemble: {', '.join(clauses)}"


def print_dry_run(trainer: EnsembleTrainer, as_json: bool) -> None:
    """Print the resolved config of `trainer` and, if all members share one architecture, its layers.

    Unless `as_json` is true, the layers are YAML comments, so that the output is a valid config.
    """
    log_fit_summary(trainer)
    settings = dump_settings(trainer.config.settings)
    network = _get_representative_network(trainer)
    if as_json:
        layers = [_serialize_layer(layer) for layer in network.summarize_layers()] if network else None
        parameter_count = network.parameter_count if network else None
        terminal.print_json({"config": settings, "layers": layers, "parameters": parameter_count})
    else:
        table_lines = _format_layer_table(network).splitlines() if network else []
        terminal.print_result("\n".join([dump_yaml(settings), *(f"# {line}" for line in table_lines)]))


def _serialize_layer(layer: LayerSummary) -> dict[str, Any]:
    return {"name": layer.name, "title": layer.title, "shape": layer.shape, "parameters": layer.parameters}


def _format_layer_table(network: Network) -> str:
    header = ("layer", "", "shape", "parameters")
    rows = [
        (layer.name, layer.title, format_shape(layer.shape), layer.parameters) for layer in network.summarize_layers()
    ]
    return terminal.format_table([header, *rows, ("total", "", "", network.parameter_count)], left_aligned_count=3)


def print_fit_result(result: FitResult, as_json: bool, quiet: bool) -> None:
    model = result.model
    metrics = model.metrics
    if model.run and not quiet and terminal.is_terminal(sys.stderr):
        _print_loss_curve(model, RunDirectory(model.run))
    _log_training_summary(model, result.seconds)
    if "portfolio" in metrics:
        terminal.logger.info(f"\n{_format_portfolio(metrics['portfolio'])}\n")
    if as_json:
        terminal.print_json(metrics)
    else:
        terminal.print_result(format_metrics_table({name: metrics[name] for name in SPLIT_NAMES}), has_heading=True)
        if "evidence" in metrics:
            show_evidence(metrics["evidence"])
    for warning in result.warnings:
        terminal.logger.warning(warning)
    if metrics["diagnosis"]:
        terminal.logger.info(f"\n{_format_diagnosis(metrics['diagnosis'], Path(metrics['run']))}")


def _log_training_summary(model: Model, seconds: float) -> None:
    metrics = model.metrics
    epochs = "1 epoch" if metrics["epochs"] == 1 else f"{metrics['epochs']:,} epochs"
    terminal.logger.info(f"Trained for {epochs} in {format_duration(seconds)}: {metrics['ending']}.")
    if len(model.members) > 1:
        terminal.logger.info(f"Saved the ensemble (median best epoch {metrics['best_epoch']:,}) to {metrics['run']}")
    else:
        terminal.logger.info(f"Saved the model of epoch {metrics['best_epoch']:,} to {metrics['run']}")
    if decision_rule := format_decision_rule(model):
        terminal.logger.info(decision_rule)


def _format_portfolio(candidates: Sequence[CandidateSummary]) -> str:
    metric = candidates[0]["metric"]
    header = ("candidate", "members", f"screening {metric}", f"validation {metric}", "weight")
    rows = [
        (entry["name"], entry["members"], entry["screening"], entry["validation"], f"{entry['weight']:.0%}")
        for entry in candidates
    ]
    return terminal.format_table([header, *rows])


def _format_diagnosis(diagnosis: Mapping[str, Any], run_path: Path) -> str:
    """Format the `diagnosis` of metrics.json, with its recommendations up to the first one that has a command.

    The command is on a separate, unwrapped line, so that it can be copied.
    """
    recommendation_texts = []
    command_line = None
    for entry in diagnosis["advice"]:
        recommendation_texts.append(entry["text"])
        if entry["command"]:
            command_line = Recommendation(entry["text"], tuple(entry["words"]), entry["command"]).format_command_line(
                run_path
            )
            break
    text = f"Diagnosis: {diagnosis['headline']} ({diagnosis['comparison']})."
    if recommendation_texts:
        punctuation = ":" if command_line else "."
        text += f" Try {', or '.join(recommendation_texts)}{punctuation}"
    lines = textwrap.wrap(text, DIAGNOSIS_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    if command_line:
        lines.append(f"  {command_line}")
    return "\n".join(lines)


def _print_loss_curve(model: Model, directory: RunDirectory) -> None:
    """Print the loss curve of the primary member of `model`, if standard error can encode braille characters."""
    if "utf" not in (sys.stderr.encoding or "").lower():
        return
    history = read_history(directory.history)
    summary = model.metrics
    if member_numbers := history.get("member"):
        member_index = next(index for index, member in enumerate(model.members) if member is model.primary_member)
        summary = model.metrics["members"][member_index]
        row_mask = [number == summary["member"] for number in member_numbers]
        history = {name: list(compress(values, row_mask)) for name, values in history.items()}
    width = max(MIN_CURVE_WIDTH, min(MAX_CURVE_WIDTH, shutil.get_terminal_size().columns - CURVE_MARGIN))
    if lines := render_loss_curve(history, summary["best_epoch"], width):
        terminal.print_colored_lines([[], *lines, []])
