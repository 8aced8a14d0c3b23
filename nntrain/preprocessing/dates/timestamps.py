"""`Timestamps`, wall-clock times with their UTC offsets, and `Clock`, which converts them to the training zone."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.io.time_zones import UTC, compute_utc_offsets, get_time_zone

_DAYLIGHT_SAVING_SECONDS = 3600
_ISO_MINUTE_LENGTH = len("2024-01-31T13:45")


@dataclass(frozen=True, eq=False)
class Timestamps:
    """The wall-clock `seconds` since 1970 of each row, with NaN for a missing value.

    `utc_offsets` is in seconds. It is NaN for a row without an offset, and None if no row has one. `time_zone` is the
    IANA name of the zone, if the source has one.
    """

    seconds: Array
    utc_offsets: Array | None = None
    time_zone: str | None = None

    @classmethod
    def from_datetime64(cls, values: Array) -> Self:
        """Convert the dates `values`, or the `timedelta64` times since midnight."""
        if values.dtype.kind == "m":
            return cls(values / np.timedelta64(1, "s"))
        if np.datetime_data(values.dtype)[0] == "ns":  # NumPy's conversion overflows for pandas.Timestamp.min
            microseconds = values.view(np.int64) // 1000
        else:
            microseconds = values.astype("M8[us]", copy=False).view(np.int64)
        seconds = np.where(np.isnat(values), np.nan, microseconds / 1e6)
        if (time_zone := get_time_zone(values)) is None:
            return cls(seconds)
        utc_offsets = compute_utc_offsets(seconds, time_zone)
        is_fixed_offset = time_zone[0] in "+-"
        return cls(seconds + utc_offsets, utc_offsets, None if is_fixed_offset else time_zone)


def cast_iso_timestamps(strings: Any) -> Timestamps | None:
    """Parse the Arrow `strings`. Return None unless all are in ISO 8601 format, either all with an offset or none."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from nntrain.io.arrow import to_numpy

    def cast_to_seconds(column: Any, time_zone: str | None) -> Array:
        column[:20].cast(pa.timestamp("us", time_zone))  # fails fast for another format
        return to_numpy(column.cast(pa.timestamp("us", time_zone)), np.int64) / 1e6

    with suppress(pa.ArrowInvalid):
        return Timestamps(cast_to_seconds(strings, None))
    with suppress(pa.ArrowInvalid):
        utc_seconds = cast_to_seconds(strings, UTC)
        wall_clock_minutes = cast_to_seconds(pc.utf8_slice_codeunits(strings, 0, _ISO_MINUTE_LENGTH), None)
        utc_offsets = wall_clock_minutes - 60 * np.floor(utc_seconds / 60)
        return Timestamps(utc_seconds + utc_offsets, utc_offsets)
    return None


@dataclass(frozen=True)
class Clock:
    """The zone of a training column: a named `time_zone`, or else the distinct `utc_offsets` of its cells, in seconds.

    A time without an offset is always a wall-clock time of this zone.
    """

    time_zone: str | None = None
    utc_offsets: tuple[int, ...] = ()

    @classmethod
    def from_timestamps(cls, timestamps: Timestamps) -> Self:
        if timestamps.time_zone or timestamps.utc_offsets is None:
            return cls(timestamps.time_zone)
        offsets = tuple(int(offset) for offset in find_unique(timestamps.utc_offsets) if not np.isnan(offset))
        return cls(UTC) if offsets == (0,) else cls(utc_offsets=offsets)

    def find_inconvertible_row(self, timestamps: Timestamps) -> int | None:
        """Return the first row of `timestamps` in UTC if the offset varied in training and was never 0, or None."""
        if len(self.utc_offsets) < 2 or 0 in self.utc_offsets or timestamps.utc_offsets is None:
            return None
        is_utc = timestamps.utc_offsets == 0
        return int(is_utc.argmax()) if is_utc.any() else None

    def convert_timestamps(self, timestamps: Timestamps) -> Array:
        """Return the wall-clock seconds of `timestamps` in this zone, or as written if its offset is unknown."""
        seconds, offsets = timestamps.seconds, timestamps.utc_offsets
        if offsets is None or (self.time_zone and self.time_zone == timestamps.time_zone):
            return seconds
        if self.time_zone:
            return seconds + np.nan_to_num(compute_utc_offsets(seconds - offsets, self.time_zone) - offsets)
        if len(self.utc_offsets) != 1:
            return seconds
        shifts = np.nan_to_num(self.utc_offsets[0] - offsets)
        is_daylight_saving_change = (np.abs(shifts) == _DAYLIGHT_SAVING_SECONDS) & (offsets != 0)
        return np.where(is_daylight_saving_change, seconds, seconds + shifts)
