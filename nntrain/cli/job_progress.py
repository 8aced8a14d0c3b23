"""The progress of folds or trials: a live table in a terminal, and one line for each completed item in a pipe."""

import sys
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Self

from nntrain.cli import terminal
from nntrain.cli.progress import LiveDisplay
from nntrain.formatting import format_duration

REDRAW_INTERVAL_SECONDS = 0.25


class JobProgress:
    def __init__(self) -> None:
        self._display = LiveDisplay() if terminal.is_terminal(sys.stderr) else None
        self._start_time = monotonic()
        self._next_redraw_time = self._start_time
        self._printed_numbers: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._display:
            self._display.close()

    def format_elapsed_time(self) -> str:
        return format_duration(monotonic() - self._start_time)

    def update_display(
        self, completed_numbers: Iterable[int], format_line: Callable[[int], str], format_table: Callable[[], str]
    ) -> None:
        """Redraw `format_table()`, or in a pipe print `format_line(number)` for new entries of `completed_numbers`."""
        if self._display is None:
            for number in sorted(set(completed_numbers) - self._printed_numbers):
                self._printed_numbers.add(number)
                terminal.print_message(format_line(number))
        elif monotonic() >= self._next_redraw_time:
            from rich.text import Text

            self._display.show_content(Text(format_table(), no_wrap=True, overflow="ellipsis"))
            self._next_redraw_time = monotonic() + REDRAW_INTERVAL_SECONDS
