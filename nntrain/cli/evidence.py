"""Prints the hyperparameters that the evidence framework estimated."""

from typing import TYPE_CHECKING

from nntrain.cli import terminal
from nntrain.formatting import format_number

if TYPE_CHECKING:
    from nntrain.inspection.evidence_summary import EvidenceJson, WeightGroupJson

MAX_INPUTS_SHOWN = 30
_GROUP_HEADER = ("weight decay", "effective parameters")


def show_evidence(evidence: EvidenceJson) -> None:
    summary_rows = [
        ("log evidence", f"{evidence['log_evidence']:,.2f}"),
        ("effective parameters", f"{evidence['effective_parameters']:,.1f} of {evidence['parameters']:,}"),
    ]
    if evidence["noise"]:
        summary_rows += [(f"noise of {name}", format_number(std)) for name, std in evidence["noise"].items()]
    terminal.print_result("\n" + terminal.format_table(summary_rows))
    if evidence["layers"]:
        layer_rows = [(group["name"], *_format_group_cells(group)) for group in evidence["layers"]]
        terminal.print_section(terminal.format_table([("layer", *_GROUP_HEADER), *layer_rows]))
    if evidence["inputs"]:
        shown_groups = evidence["inputs"][:MAX_INPUTS_SHOWN]
        input_rows = [(group["name"], group["relevance"], *_format_group_cells(group)) for group in shown_groups]
        terminal.print_section(terminal.format_table([("input", "relevance", *_GROUP_HEADER), *input_rows]))
    omitted_count = len(evidence["inputs"]) - MAX_INPUTS_SHOWN
    if omitted_count > 0:
        terminal.print_result(f"and {omitted_count:,} inputs with lower relevance; --json lists all inputs")


def _format_group_cells(group: WeightGroupJson) -> tuple[str, str]:
    return f"{group['weight_decay']:.2e}", f"{group['effective_parameters']:,.1f}"
