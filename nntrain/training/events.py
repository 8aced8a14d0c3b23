"""The events that a `Trainer` yields. After any event, the caller may save the trainer's state or stop iterating."""

from typing import NamedTuple


class EpochProgress(NamedTuple):
    """The completed `fraction` of the current epoch, yielded about every 50 ms during a long epoch."""

    fraction: float


class EpochEnd(NamedTuple):
    """The end of an epoch, with its `row` of history.csv."""

    row: dict[str, float | None]
