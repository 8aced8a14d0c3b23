"""Time zones of `datetime64` arrays. An array with a zone has UTC values, and the zone in the metadata of its dtype."""

import numpy as np

from nntrain.dataset import Array

UTC = "UTC"


def attach_time_zone(timestamps: Array, time_zone: str | None) -> Array:
    """Return a view of the UTC `timestamps` with `time_zone`, an IANA name or an offset such as "+02:00"."""
    return (
        timestamps.view(np.dtype(timestamps.dtype.str, metadata={"time_zone": time_zone})) if time_zone else timestamps
    )


def get_time_zone(timestamps: Array) -> str | None:
    metadata = timestamps.dtype.metadata
    return metadata.get("time_zone") if metadata else None


def compute_utc_offsets(utc_seconds: Array, time_zone: str) -> Array:
    """Return the offset of `time_zone` from UTC, in seconds, at each Unix time in `utc_seconds`. NaN propagates."""
    if time_zone == UTC:
        return 0 * utc_seconds
    import pyarrow as pa
    import pyarrow.compute as pc

    from nntrain.io.arrow import from_numpy, to_numpy

    instants = np.floor(np.nan_to_num(utc_seconds)).astype(np.int64)
    local_times = pc.local_timestamp(from_numpy(instants).cast(pa.timestamp("s", time_zone)))
    return np.where(np.isnan(utc_seconds), np.nan, to_numpy(local_times, np.int64) - instants)
