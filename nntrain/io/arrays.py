"""Readers for NumPy and HDF5 files, which contain an array `inputs` and optionally an array `targets`."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.binary_formats import compute_chunk_row_count, translate_read_errors
from nntrain.io.buffer_reuse import allocate_releasable
from nntrain.io.dataframe import check_input_shape, from_arrays
from nntrain.io.limits import check_memory
from nntrain.io.table import Table, format_names

_READ_BYTES = 1 << 18
# An HDF5 dataset that exceeds both limits has a declared shape but no stored data.
_MAX_UNWRITTEN_BYTES = 16 << 20
_MAX_COMPRESSION_RATIO = 10_000


def read_numpy(file: IO[bytes], origin: str) -> Table:
    """Read `file`: an .npz archive with `inputs` and optional `targets`, or an .npy array of inputs."""
    with translate_read_errors(origin, "NumPy arrays"):
        if not zipfile.is_zipfile(file):
            file.seek(0)
            return from_arrays(origin, _read_npy(file, origin), None)
        archive = zipfile.ZipFile(file)
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if "inputs" not in names:
            raise _make_missing_inputs_error(origin, names)
        targets = _read_npy(archive.open("targets.npy"), origin) if "targets" in names else None
        return from_arrays(origin, _read_npy(archive.open("inputs.npy"), origin), targets)


def _read_npy(file: IO[bytes], origin: str) -> Array:
    """Validate the .npy header of `file`, then read the array into a buffer from `allocate_releasable`."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise DataError(
            f"{origin} contains pickled objects, which can execute code when loaded",
            hint="convert string arrays with .astype(str) before saving",
        )
    check_input_shape(origin, shape, dtype)
    byte_count = math.prod(shape) * dtype.itemsize
    check_memory(byte_count, f"an array in {origin}", "save the data as .h5, which is streamed")
    buffer = allocate_releasable(byte_count)
    for start in range(0, byte_count, _READ_BYTES):
        end = min(byte_count, start + _READ_BYTES)
        chunk = file.read(end - start)
        if len(chunk) < end - start:
            raise EOFError(f"the array is truncated after {start + len(chunk):,} of {byte_count:,} bytes")
        buffer[start:end] = chunk
    return np.ndarray(shape, dtype, buffer, order="F" if is_fortran_order else "C")


def read_hdf5(file: IO[bytes], origin: str, should_load_all: Callable[[int], bool]) -> Iterator[Table]:
    """Yield the rows of `file` in chunks, or as one table if `should_load_all(inputs.nbytes)` is true."""
    import h5py

    with translate_read_errors(origin, "HDF5"), h5py.File(file, "r") as group:
        inputs = _open_hdf5_dataset(group, "inputs", origin)
        targets = _open_hdf5_dataset(group, "targets", origin) if "targets" in group else None
        row_count = len(inputs)
        if targets is not None and len(targets) != row_count:
            raise DataError(
                f"{origin}: `inputs` has {row_count:,} rows, but `targets` has {len(targets):,}",
                hint="provide one target per row",
            )
        if not row_count or should_load_all(inputs.nbytes):
            yield from_arrays(origin, inputs[:], None if targets is None else targets[:])
            return
        chunk_row_count = compute_chunk_row_count(row_count, inputs.nbytes)
        for start in range(0, row_count, chunk_row_count):
            rows = slice(start, start + chunk_row_count)
            table = from_arrays(origin, inputs[rows], None if targets is None else targets[rows], start)
            yield replace(table, file_row_count=row_count)


def _open_hdf5_dataset(group: Any, name: str, origin: str) -> Any:
    """Return the dataset `name` of `group`. Raise a `DataError` for a soft or external link, which h5py follows."""
    import h5py

    link = group.get(name, getlink=True)
    if link is None:
        raise _make_missing_inputs_error(origin, group)
    dataset = group[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
        raise DataError(
            f"{origin}: `{name}` is a link or a group, and links are not followed",
            hint="store the dataset in this file",
        )
    check_input_shape(origin, dataset.shape or (), dataset.dtype)
    if dataset.nbytes > max(_MAX_UNWRITTEN_BYTES, _MAX_COMPRESSION_RATIO * dataset.id.get_storage_size()):
        raise DataError(
            f"{origin}: `{name}` declares {dataset.nbytes / 1e9:,.1f} GB, "
            f"but stores {dataset.id.get_storage_size():,} bytes",
            hint="export the file again",
        )
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    check_memory(chunk_bytes, f"a chunk of {origin}", "use a smaller HDF5 chunk size")
    return dataset


def _make_missing_inputs_error(origin: str, array_names: Iterable[str]) -> DataError:
    return DataError(
        f"{origin} has no array `inputs` (found: {format_names(array_names) or 'no arrays'})",
        hint="name the arrays `inputs` and `targets`",
    )
