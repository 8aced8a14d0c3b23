"""The `nntrain schema` command."""

from nntrain.cli import terminal


def run_command() -> None:
    """Print the JSON Schema of the config, for validation and completion in editors."""
    from nntrain.config.json_schema import build_json_schema

    terminal.print_json(build_json_schema())
