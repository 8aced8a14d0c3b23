"""Formats numbers and user-supplied text for display, in both the terminal and the HTML report."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

# C0 and C1 controls except the newline, line and paragraph separators, bidirectional controls, and lone surrogates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, except the newline, with its backslash escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0]).strip("'"), text)


def format_number(value: Any) -> str:
    """Format `value` to about four significant digits. Integers are written in full, and None or NaN as a dash."""
    if value is None or value != value:  # only NaN differs from itself
        return "-"
    magnitude = abs(value)
    if isinstance(value, int) or 1000 <= magnitude < 1e12:
        return f"{value:,.0f}"
    if magnitude >= 0.1 or 0 < magnitude < 0.001:
        return f"{value:#.4g}"
    return f"{value:.4f}"


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 10:
        return f"{seconds:.1f} s"
    total_minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    if hours:
        return f"{hours:,} h {minutes:02} min"
    if minutes:
        return f"{minutes} min {remaining_seconds:02} s"
    return f"{remaining_seconds} s"


def get_display_width(text: str) -> int:
    """Return the width of `text` in terminal columns. Wide East Asian characters take 2, and combining marks 0."""
    width = 0
    for character in text:
        width += 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        if unicodedata.combining(character):
            width -= 1
    return width


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` on one line, with control characters escaped, and at most `max_width` columns wide.

    An ellipsis replaces the middle of a longer text, because names often differ only in their suffix.
    """
    if len(text) > 4 * max_width:  # bounds the cost for a very long text
        text = text[: 2 * max_width] + text[-2 * max_width :]
    text = escape_control_characters(text).replace("\n", "\\n")
    truncated = text
    kept_length = min(len(text), max_width)
    while get_display_width(truncated) > max_width:
        kept_length -= 1
        suffix_length = kept_length // 3
        prefix = text[: kept_length - suffix_length]
        suffix = text[len(text) - suffix_length :]
        truncated = f"{prefix}\N{HORIZONTAL ELLIPSIS}{suffix}"
    return truncated
