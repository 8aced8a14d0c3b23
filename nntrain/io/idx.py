"""The reader for IDX, the MNIST format: two zero bytes, a type code, the rank, the shape, then big-endian values."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.images import ImageBatch, allocate_images

_DTYPE_BY_TYPE_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_GZIP_RATIO = 1032
_CHUNK_BYTES = 1 << 20
_READ_ERRORS = (OSError, EOFError, zlib.error)
_REPLACE_HINT = "download or copy the file again"


def is_idx(path: Path) -> bool:
    """Return whether `path`, after any gzip decompression, starts with an IDX magic number."""
    try:
        if not path.is_file():  # reading from a pipe would consume its bytes
            return False
        with _open_file(path) as file:
            return _is_idx_magic(file.read(4))
    except _READ_ERRORS:
        return bool(re.search(r"idx\d-ubyte", path.name))  # so that `read_idx` reports the error


def read_idx(path: Path) -> ImageBatch:
    """Read the images in `path`, and the labels from the matching labels file if one exists."""
    pixels = _read_array(path)
    if pixels.ndim not in (3, 4):
        raise DataError(
            f"{path}: contains an array of shape {pixels.shape}, but images have 3 or 4 dimensions",
            hint="specify the images file",
        )
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32)
        if not np.isfinite(pixels).all():
            raise DataError(f"{path}: contains NaN or infinite pixel values", hint="fix or remove the affected images")
    labels_path = _find_labels_file(path)
    labels = _read_labels(labels_path, len(pixels)) if labels_path else None
    return ImageBatch(pixels.reshape(*pixels.shape[:3], -1), labels, None)


def _find_labels_file(images_path: Path) -> Path | None:
    """Return the labels file for `images_path`, such as train-labels-idx1-ubyte[.gz] for train-images-idx3-ubyte.gz."""
    name, replacement_count = re.subn("image(?!.*image)", "label", images_path.name.removesuffix(".gz"))
    if not replacement_count:
        return None
    name = re.sub("idx[34]", "idx1", name)
    candidates = (images_path.with_name(name), images_path.with_name(f"{name}.gz"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _read_labels(path: Path, image_count: int) -> Array:
    labels = _read_array(path)
    if labels.shape != (image_count,):
        raise DataError(
            f"{path}: contains labels of shape {labels.shape} for {image_count:,} images",
            hint="use the matching labels file",
        )
    return labels


def _open_file(path: Path) -> io.BufferedIOBase:
    """Open `path`, detecting gzip by its magic number, because a decompressed download may retain the .gz suffix."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if is_gzipped else path.open("rb")


def _is_idx_magic(magic: bytes) -> bool:
    if len(magic) != 4:
        return False
    type_code, ndim = magic[2:]
    return magic.startswith(b"\0\0") and type_code in _DTYPE_BY_TYPE_CODE and 1 <= ndim <= 4


def _read_array(path: Path) -> Array:
    try:
        with _open_file(path) as file:
            shape, dtype = _read_header(path, file)
            values = allocate_images(path, shape, dtype)
            buffer = values.reshape(-1).view(np.uint8).data
            # Read in chunks, because gzip allocates a second copy of the bytes that one call requests.
            bytes_read = 0
            for start in range(0, len(buffer), _CHUNK_BYTES):
                bytes_read += file.readinto(buffer[start : start + _CHUNK_BYTES])
            # Reading past the end also makes gzip verify its checksum.
            if bytes_read < len(buffer) or file.read(1):
                raise _make_length_error(path, shape)
            return values
    except (*_READ_ERRORS, struct.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot read this IDX file ({cause})", hint=_REPLACE_HINT) from error


def _read_header(path: Path, file: io.BufferedIOBase) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype in the header of `file`, after validating them against the size of `path`."""
    magic = file.read(4)
    if not _is_idx_magic(magic):
        raise DataError(f"{path}: not an IDX file (magic number {magic!r})", hint=_REPLACE_HINT)
    type_code, ndim = magic[2:]
    dtype = np.dtype(_DTYPE_BY_TYPE_CODE[type_code])
    shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
    max_bytes = path.stat().st_size * (_MAX_GZIP_RATIO if isinstance(file, gzip.GzipFile) else 1)
    if not 0 < math.prod(shape) * dtype.itemsize <= max_bytes:
        raise _make_length_error(path, shape)
    return shape, dtype


def _make_length_error(path: Path, shape: tuple[int, ...]) -> DataError:
    dimensions = " x ".join(f"{length:,}" for length in shape)
    return DataError(
        f"{path}: truncated or corrupt: the data does not match the shape {dimensions} in the header",
        hint=_REPLACE_HINT,
    )
