"""Prints the results of `nntrain inspect` as tables."""

import textwrap

from nntrain.cli import terminal
from nntrain.cli.evidence import show_evidence
from nntrain.formatting import format_number, format_shape
from nntrain.inspection.inspector import MIN_SATURATED_FRACTION, InputsJson, InspectionJson, UnitsJson
from nntrain.inspection.loss_surface import CurvatureJson, GradientJson

MAX_INPUTS_SHOWN = 20
LINE_WIDTH = 79


def show_inspection(inspection: InspectionJson) -> None:
    row_count = inspection["rows"]
    _show_layers(inspection)
    if inspection["units"] and inspection["units"]["layers"]:
        _show_units(inspection["units"], row_count)
    if inspection["inputs"]:
        _show_feature_importance(inspection["inputs"], row_count)
    if inspection["gradient"]:
        _show_loss_surface(inspection["gradient"], inspection["curvature"], row_count)
    if inspection["evidence"]:
        show_evidence(inspection["evidence"])


def _show_layers(inspection: InspectionJson) -> None:
    header = ("layer", "", "shape", "parameters")
    rows = [
        (layer["name"], layer["title"], format_shape(layer["shape"]), layer["parameters"])
        for layer in inspection["layers"]
    ]
    footer = ("total", "", "", inspection["parameters"])
    terminal.print_result(terminal.format_table([header, *rows, footer], left_aligned_count=3), has_heading=True)
    if inspection["members"] > 1:
        _print_paragraph(
            f"This is one of {inspection['members']} ensemble members. Feature importance is for the whole ensemble."
        )


def _show_units(units: UnitsJson, row_count: int) -> None:
    header = ("layer", "activation", "units", "dead", "saturated", "flat")
    rows = [
        (layer["name"], layer["activation"], layer["units"], layer["dead"], layer["saturated"], f"{layer['flat']:.0%}")
        for layer in units["layers"]
    ]
    terminal.print_section(terminal.format_table([header, *rows], left_aligned_count=2))
    _print_paragraph(
        f"On {_format_sample_size(units['rows'], row_count)}. A dead unit never has a positive input. A saturated "
        f"unit has a derivative near 0 for at least {MIN_SATURATED_FRACTION:.0%} of its inputs."
    )


def _show_feature_importance(inputs: InputsJson, row_count: int) -> None:
    ranking = inputs["ranking"]
    if not any(entry["effect"] for entry in ranking):
        terminal.print_result("\nEvery input is constant on these rows, or has no effect on the prediction.")
        return
    has_slopes = any(entry["slope"] is not None for entry in ranking)
    header = ("input", "effect", "share", "slope")
    rows = [
        (entry["name"], entry["effect"], f"{entry['share']:.1%}", entry["slope"])
        for entry in ranking[:MAX_INPUTS_SHOWN]
    ]
    terminal.print_section(terminal.format_table([row if has_slopes else row[:-1] for row in [header, *rows]]))
    omitted_count = len(ranking) - MAX_INPUTS_SHOWN
    if omitted_count > 0:
        terminal.print_result(f"and {omitted_count:,} inputs with smaller effects; --json lists all inputs")
    caption = (
        f"On {_format_sample_size(inputs['rows'], row_count)}. The effect is the standard deviation of the prediction "
        "when only this input varies."
    )
    if has_slopes:
        caption += f" The slope is the mean derivative of {inputs['slope_of']} with respect to the input."
    _print_paragraph(caption)


def _show_loss_surface(gradient: GradientJson, curvature: CurvatureJson | None, row_count: int) -> None:
    rows = [
        ("mean loss", gradient["error"]),
        ("weight penalty", gradient["penalty"]),
        ("gradient norm", gradient["norm"]),
    ]
    if curvature:
        rows.append(("smallest eigenvalue", curvature["smallest_eigenvalue"]))
        rows.append(("largest eigenvalue", curvature["largest_eigenvalue"]))
    terminal.print_section(terminal.format_table([("loss surface", ""), *rows]))
    caption = f"The gradient is on {_format_sample_size(gradient['rows'], row_count)}."
    if not curvature:
        _print_paragraph(caption)
        return
    method = "exact" if curvature["exact"] else "estimated from Hessian-vector products"
    _print_paragraph(f"{caption} The eigenvalues are {method}, on {_format_sample_size(curvature['rows'], row_count)}.")
    terminal.print_result("")
    description = curvature["verdict"]
    if max_learning_rate := curvature["largest_learning_rate"]:
        description += f" Gradient descent is stable here for learning rates up to {format_number(max_learning_rate)}."
    _print_paragraph(description)


def _format_sample_size(sample_size: int, row_count: int) -> str:
    if sample_size != row_count:
        return f"{sample_size:,} of the {row_count:,} rows"
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def _print_paragraph(text: str) -> None:
    terminal.print_result(textwrap.fill(text, LINE_WIDTH, break_on_hyphens=False))
