"""A tree of JSON values and arrays in one HDF5 file. docs/format.md describes the layout.

The file starts with a short text header in HDF5's user block. The header holds the length and the checksum of the
rest, so the HDF5 library never parses a corrupt file.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, Literal, overload

import h5py
import numpy as np
from h5py import h5d, h5f, h5fd, h5g, h5p, h5s, h5t

from nntrain.dataset import Array
from nntrain.errors import DataError, Key
from nntrain.io.atomic_write import atomic_write
from nntrain.io.migration import ArchiveKind, migrate_tree
from nntrain.resources import get_memory_limit
from nntrain.stored_format import FORMAT_VERSION, CheckpointState, ModelState, SweepState

HEADER_BYTES = 512
MIN_CHECKED_BYTES = 1 << 24  # a smaller file is read without querying the memory limit
_MAX_ENTRY_OVERHEAD_BYTES = 4096
_BUFFER_GROWTH_FACTOR = 1.125  # of `BytesIO`
_HEADER = re.compile(rb"nntrain (?P<kind>\w+)\nformat (?P<version>\d+)\n(bytes (?P<size>\d+)\nsha256 (?P<hash>\w+)\n)?")
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_CORRUPT_HINT = "restore the file from its source, or retrain the model"

_create_hdf5_type = cache(h5t.py_create)


def save_archive(path: Path, kind: ArchiveKind, tree: Mapping[str, Any]) -> None:
    arrays: dict[Key, Array] = {}
    manifest = json.dumps({"tree": _extract_arrays(tree, (), arrays), "arrays": list(arrays)})
    body = _build_hdf5_image(manifest, arrays.values())
    with atomic_write(path) as file:
        file.write(build_header(kind, body))
        file.write(body)


@overload
def load_archive(path: Path, kind: Literal["model"]) -> ModelState: ...
@overload
def load_archive(path: Path, kind: Literal["checkpoint"]) -> CheckpointState: ...
@overload
def load_archive(path: Path, kind: Literal["sweep"]) -> SweepState: ...
def load_archive(path: Path, kind: ArchiveKind) -> Any:
    """Return the tree in the archive `path` of type `kind`, migrated to `FORMAT_VERSION`."""
    try:
        body, format_version = _read_verified_body(path, kind)
    except OSError as error:
        raise DataError(f"{path}: cannot read the {kind}: {error.strerror}") from None
    try:
        with h5py.File(io.BytesIO(body), "r") as file:
            return migrate_tree(_ArchiveReader(file, len(body)).read_tree(), kind, format_version)
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{path}: not a valid {kind}: {error}", hint=_CORRUPT_HINT) from None


def build_header(kind: str, body: bytes | memoryview, format_version: int = FORMAT_VERSION) -> bytes:
    text = f"nntrain {kind}\nformat {format_version}\nbytes {len(body)}\nsha256 {hashlib.sha256(body).hexdigest()}\n"
    return text.encode().ljust(HEADER_BYTES, b"\0")


def _extract_arrays(node: Any, key: Key, arrays: dict[Key, Array]) -> Any:
    """Return `node` with each array replaced by None, and add each array to `arrays` under its key path from `key`."""
    if type(node) in _JSON_SCALARS:
        return node
    if isinstance(node, np.ndarray):
        if node.dtype.kind not in "biuf":
            raise TypeError(f"{key}: only numeric arrays can be stored, not dtype {node.dtype}")
        arrays[key] = node
        return None
    if isinstance(node, dict):
        return {str(name): _extract_arrays(item, (*key, str(name)), arrays) for name, item in node.items()}
    if isinstance(node, list | tuple):
        return [_extract_arrays(item, (*key, index), arrays) for index, item in enumerate(node)]
    return node.item() if isinstance(node, np.generic) else node


def _build_hdf5_image(manifest: str, arrays: Iterable[Array]) -> memoryview:
    """Serialize `manifest` and `arrays` to HDF5 in memory, because HDF5 cannot recover from a failed write.

    The low-level h5py API is twice as fast as the high-level API.
    """
    entries = {"manifest": np.frombuffer(manifest.encode(), np.uint8)}
    entries |= {f"arrays/{index}": np.asarray(array, order="C") for index, array in enumerate(arrays)}
    # HDF5 cannot close its file after a `MemoryError` in `BytesIO`, so a trial allocation raises that error first.
    image_bytes = sum(array.nbytes + _MAX_ENTRY_OVERHEAD_BYTES for array in entries.values())
    np.empty(int(_BUFFER_GROWTH_FACTOR * image_bytes), np.uint8)
    image = io.BytesIO()
    file_access = h5p.create(h5p.FILE_ACCESS)
    file_access.set_fileobj_driver(h5fd.fileobj_driver, image)
    file_access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)
    dataset_creation = h5p.create(h5p.DATASET_CREATE)
    dataset_creation.set_obj_track_times(False)  # so that the output is deterministic
    with closing(h5f.create(b"%d" % id(image), fapl=file_access)) as file:
        h5g.create(file, b"arrays")
        for name, array in entries.items():
            hdf5_type = _create_hdf5_type(array.dtype)
            dataset = h5d.create(file, name.encode(), hdf5_type, h5s.create_simple(array.shape), dataset_creation)
            dataset.write(h5s.ALL, h5s.ALL, array, hdf5_type)
            dataset.close()
    return image.getbuffer()


def _read_verified_body(path: Path, kind: str) -> tuple[bytes, int]:
    """Verify the `kind`, length and checksum in the header of `path`, and return the body and format version."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        fields = _HEADER.match(header)
        if fields is None:
            raise DataError(
                f"{path}: not an nntrain {kind}, or its header is corrupt", hint="pass a run directory or its model.h5"
            )
        format_version = int(fields["version"])
        if format_version > FORMAT_VERSION:
            cause = (
                f"format {format_version} is newer than format {FORMAT_VERSION}, the latest that this nntrain supports"
            )
            raise DataError(f"{path}: {cause}", hint="upgrade nntrain")
        if (stored_kind := fields["kind"].decode()) != kind:
            raise DataError(f"{path}: the file is a {stored_kind}, not a {kind}", hint="pass the run directory instead")
        size = os.fstat(file.fileno()).st_size
        expected_size = HEADER_BYTES + int(fields["size"] or 0)
        if size != expected_size:
            cause = "truncated" if size < expected_size else "corrupt or modified"
            raise DataError(
                f"{path}: the file is {cause}: it has {size:,} bytes, not {expected_size:,}", hint=_CORRUPT_HINT
            )
        if size > MIN_CHECKED_BYTES and size > (limit := get_memory_limit()) // 2:
            raise DataError(
                f"{path}: its {size:,} bytes exceed half of the memory limit of {limit:,}",
                hint="increase the memory limit",
            )
        body = file.read()
    if header != build_header(kind, body, format_version):
        raise DataError(f"{path}: the file is corrupt or modified: its checksum does not match", hint=_CORRUPT_HINT)
    return body, format_version


class _ArchiveReader:
    """Reads only contiguous arrays stored in `file`: the checksum detects corruption, but does not authenticate it."""

    def __init__(self, file: h5py.File, size: int) -> None:
        self.file = file
        self.remaining_bytes = size

    def read_tree(self) -> dict[str, Any]:
        manifest = json.loads(self._read_array(self.file, "manifest").tobytes())
        tree = dict(manifest["tree"])
        group = self._get_entry(self.file, "arrays", h5py.Group)
        for index, key_path in enumerate(manifest["arrays"]):
            node: Any = tree
            for key in key_path[:-1]:
                node = node[key]
            node[key_path[-1]] = self._read_array(group, str(index))
        return tree

    def _get_entry(self, group: h5py.Group, name: str, expected_type: type) -> Any:
        link = group.get(name, getlink=True)
        if link is not None and not isinstance(link, h5py.HardLink):
            raise ValueError(f"HDF5 entry {name} is a soft or external link")
        if link is None or not isinstance(entry := group[name], expected_type):
            raise ValueError(f"HDF5 entry {name} is missing")
        return entry

    def _read_array(self, group: h5py.Group, name: str) -> Array:
        dataset = self._get_entry(group, name, h5py.Dataset)
        properties = dataset.id.get_create_plist()
        if properties.get_external_count() or properties.get_layout() == h5d.VIRTUAL:
            raise ValueError(f"HDF5 entry {name} is stored in another file")
        self.remaining_bytes -= dataset.nbytes
        if self.remaining_bytes < 0:
            raise ValueError(f"HDF5 entry {name} declares {dataset.nbytes:,} bytes, which exceeds the file size")
        if properties.get_layout() != h5d.CONTIGUOUS or dataset.dtype.kind not in "biuf":
            raise ValueError(f"HDF5 entry {name} is not a contiguous numeric array")  # a filter could load a plugin
        return dataset[...]
