"""The `nntrain gradcheck` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import ConfigArguments, JsonOption, split_arguments
from nntrain.formatting import format_shape

if TYPE_CHECKING:
    from nntrain.inspection.gradient_check import ArrayCheck


def run_command(arguments: ConfigArguments = None, as_json: JsonOption = False) -> None:
    """Compare backpropagated gradients with central differences. Exit with code 1 if they differ."""
    from nntrain.config.loading import load_document
    from nntrain.inspection.config_gradients import check_config_gradients
    from nntrain.inspection.gradient_check import TOLERANCE

    (config_path,), overrides = split_arguments(arguments, "CONFIG")
    checks = check_config_gradients(load_document(config_path, overrides))
    worst = max(checks, key=lambda check: check.error)
    if as_json:
        arrays = [_serialize_check(check) for check in checks]
        terminal.print_json(
            {"passed": worst.passed, "worst_error": worst.error, "tolerance": TOLERANCE, "arrays": arrays}
        )
    else:
        terminal.print_result(_format_check_table(checks), has_heading=True)
        status = "Passed" if worst.passed else "Failed"
        terminal.print_result(
            f"\n{status}: the maximum relative error is {worst.error:.1e}, in {worst.name}; "
            f"the tolerance is {TOLERANCE:g}."
        )
    if not worst.passed:
        raise typer.Exit(1)


def _serialize_check(check: ArrayCheck) -> dict[str, Any]:
    return {
        "name": check.name,
        "shape": check.shape,
        "checked": check.checked,
        "error": check.error,
        "passed": check.passed,
    }


def _format_check_table(checks: Sequence[ArrayCheck]) -> str:
    rows = [
        (check.name, format_shape(check.shape), check.checked, f"{check.error:.1e}", "ok" if check.passed else "FAILED")
        for check in checks
    ]
    return terminal.format_table([("array", "shape", "checked", "error", ""), *rows], left_aligned_count=2)
