"""Writes results to standard output, and progress, log messages and errors to standard error.

User-supplied text is never interpreted as markup or as an escape sequence.
"""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, Literal, NamedTuple

import typer

from nntrain.formatting import escape_control_characters, format_number, get_display_width
from nntrain.io.atomic_write import to_json

logger = logging.getLogger("nntrain")
SEVERITY_COLORS = {"error": "red", "warning": "yellow"}
COLUMN_SEPARATOR = "  "


class Span(NamedTuple):
    """A run of `text` in one `color`, where None is the terminal's default."""

    text: str
    color: str | None = None


type ColoredLine = Sequence[Span]


def is_terminal(stream: IO[str]) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def print_result(text: str, has_heading: bool = False) -> None:
    """Print `text` to standard output. If `has_heading` is true, the first line is bold in a terminal."""
    first_line, newline, remainder = escape_control_characters(text).partition("\n")
    if has_heading:
        first_line = _apply_style(first_line, sys.stdout, bold=True)
    sys.stdout.write(f"{first_line}{newline}{remainder}\n")


def print_section(text: str) -> None:
    """Print a blank line, and then `text` with its first line as a heading."""
    print_result("")
    print_result(text, has_heading=True)


def print_json(value: Any) -> None:
    print_result(to_json(value).rstrip())


def print_message(text: str, severity: Literal["error", "warning"] | None = None) -> None:
    """Print `text` to standard error, prefixed with `severity`."""
    prefix = _apply_style(f"{severity}: ", sys.stderr, bold=True, fg=SEVERITY_COLORS[severity]) if severity else ""
    sys.stderr.write(f"{prefix}{escape_control_characters(text)}\n")


def print_colored_lines(lines: Sequence[ColoredLine]) -> None:
    """Print `lines` to standard error."""
    for line in lines:
        sys.stderr.write("".join(map(_render_span, line)) + "\n")


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the INFO and higher records of the "nntrain" logger to standard error within the `with` block."""
    handler = _StderrHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def suppress_info_logs() -> None:
    logger.setLevel(logging.WARNING)


def format_table(rows: Sequence[Sequence[Any]], left_aligned_count: int = 1) -> str:
    """Align `rows` without wrapping or truncation. Only the first `left_aligned_count` columns are left-aligned."""
    # Every fit and eval prints a table, and importing rich.table takes 25 ms, about 5% of a short command.
    cells = [[_format_cell(value) for value in row] for row in rows]
    column_widths = [max(map(get_display_width, column)) for column in zip(*cells, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (column_widths[column_index] - get_display_width(cell))
        return cell + padding if column_index < left_aligned_count else padding + cell

    lines = [COLUMN_SEPARATOR.join(pad_cell(index, cell) for index, cell in enumerate(row)) for row in cells]
    return "\n".join(line.rstrip() for line in lines)


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return escape_control_characters(value).replace("\n", "\\n")
    return format_number(value)


def _render_span(span: Span) -> str:
    text = escape_control_characters(span.text)
    return _apply_style(text, sys.stderr, fg=span.color) if span.color else text


def _apply_style(text: str, stream: IO[str], **style: Any) -> str:
    """Return `text` with the ANSI codes for `style`, if `stream` is a terminal and NO_COLOR is not set."""
    return typer.style(text, **style) if is_terminal(stream) and not os.environ.get("NO_COLOR") else text


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage(), severity="warning" if record.levelno >= logging.WARNING else None)
