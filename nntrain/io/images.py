"""Loading of image files into one integer array with a common size, channel count and bit depth."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nntrain.concurrency import ThreadPool
from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.image_directories import ImageFile, has_image_suffix, list_images
from nntrain.io.limits import check_memory, should_load_into_memory
from nntrain.io.read_options import SizeChooser
from nntrain.resources import get_core_count

if TYPE_CHECKING:
    from nntrain.io.image_decoding import ImageFormat

log = logging.getLogger("nntrain")

type ImageSize = tuple[int, int]  # height, width
type ResizeMode = Literal["stretch", "crop", "pad"]

BATCH_BYTES = 1 << 24
MAX_MEMORY_BYTES = 192 << 20  # more decoded pixels are cached on disk
_MAX_NATIVE_AREA = 128 * 128  # by default, larger images are downscaled to `_DOWNSCALED_AREA`
_DOWNSCALED_AREA = 64 * 64
_MAX_THREADS = 8  # each thread may hold a full-resolution decoded image
_MAX_SERIAL_FILE_BYTES = 8192
_FILE_SIZE_SAMPLE_COUNT = 16
_CONVERTIBLE_FORMATS = {("uint8", 1), ("uint8", 3), ("uint16", 1)}  # dtype, channels


@dataclass(frozen=True, eq=False)
class ImageBatch:
    pixels: Array  # (n, height, width, channels), uint8 or uint16, possibly a `DiskArray`; or float32 from an IDX file
    labels: Array | None  # (n,) strings, or numbers for an IDX file
    names: Array | None  # (n,) strings: each file's path relative to the directory that was read


def is_image_source(path: Path) -> bool:
    """Return whether `path` is a directory or has an image file suffix."""
    return path.is_dir() or has_image_suffix(path)


def read_images(
    path: Path,
    size: ImageSize | None = None,
    channels: int | None = None,
    depth: int | None = None,
    resize: ResizeMode = "stretch",
    choose_large_size: SizeChooser | None = None,
) -> ImageBatch:
    """Read `path`: a directory with one subdirectory per class, a flat directory, or one image file.

    Any of `size`, `channels` and `depth` that is None is inferred from the image headers.
    """
    files = list_images(path, labeled=True)
    pixels = load_images(path, files, size, channels, depth, resize, choose_large_size)
    return _build_batch(pixels, files, _has_labels(files))


def load_images(
    path: Path,
    files: Sequence[ImageFile | None],
    size: ImageSize | None,
    channels: int | None,
    depth: int | None,
    resize: ResizeMode,
    choose_large_size: SizeChooser | None = None,
) -> Any:
    """Decode the `files` that `path` lists to a NumPy array, or to a `DiskArray` above `MAX_MEMORY_BYTES`."""
    image_format = _resolve_image_format(path, list(filter(None, files)), size, channels, depth, choose_large_size)
    shape = (len(files), *image_format.shape)
    byte_count = math.prod(shape) * image_format.dtype.itemsize
    if len(files) == 1 or (byte_count <= MAX_MEMORY_BYTES and should_load_into_memory(byte_count)):
        return decode_images(files, image_format, resize, allocate_images(path, shape, image_format.dtype))
    from nntrain.io.disk_array import DiskArray

    return decode_images(files, image_format, resize, DiskArray(shape, image_format.dtype))


def stream_images(
    path: Path, size: ImageSize, channels: int, depth: int = 8, resize: ResizeMode = "stretch", labeled: bool = False
) -> Iterator[ImageBatch]:
    """Yield the images under `path` in batches of about `BATCH_BYTES`.

    With `labeled`, images outside the class directories are skipped.
    """
    files = list_images(path, labeled)
    image_format = _resolve_image_format(path, files, size, channels, depth)
    has_labels = _has_labels(files)
    batch_size = choose_batch_size(image_format)
    for start in range(0, len(files), batch_size):
        batch_files = files[start : start + batch_size]
        pixels = allocate_images(path, (len(batch_files), *image_format.shape), image_format.dtype)
        yield _build_batch(decode_images(batch_files, image_format, resize, pixels), batch_files, has_labels)


def choose_batch_size(image_format: ImageFormat) -> int:
    """Return the number of images in about `BATCH_BYTES`, as a power of two, which fills whole tiles."""
    image_bytes = math.prod(image_format.shape) * image_format.dtype.itemsize
    return max(_MAX_THREADS, 1 << (BATCH_BYTES // image_bytes).bit_length())


def convert_images(
    path: Path, pixels: Array, size: ImageSize, channels: int, depth: int = 8, resize: ResizeMode = "stretch"
) -> Array:
    """Convert the (n, height, width, channels) `pixels` of the array file `path` to `size`, `channels` and `depth`."""
    if pixels.shape[1:] == (*size, channels) and pixels.dtype == f"uint{depth}":
        return pixels
    if (pixels.dtype.name, pixels.shape[-1]) not in _CONVERTIBLE_FORMATS:
        raise DataError(
            f"{path}: cannot convert {pixels.dtype} images of shape {pixels.shape[1:]}",
            hint=f"save them as uint{depth} of shape {(*size, channels)}",
        )
    from nntrain.io.image_decoding import convert_array

    image_format = _resolve_image_format(path, [], size, channels, depth)
    converted = allocate_images(path, (len(pixels), *size, channels), np.dtype(f"uint{depth}"))
    for index, image in enumerate(pixels):
        converted[index] = convert_array(image, image_format, resize)
    return converted


def allocate_images(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Allocate an array of `shape` and `dtype` for the images of `path`, if it is within half of the memory limit."""
    subject = f"{path}: loading {shape[0]:,} images of {'x'.join(map(str, shape[1:]))}"
    check_memory(math.prod(shape) * dtype.itemsize, subject, "reduce the image count or data.size")
    return np.empty(shape, dtype)


def _has_labels(files: list[ImageFile]) -> bool:
    return all(file.label is not None for file in files)


def _resolve_image_format(
    path: Path,
    files: list[ImageFile],
    size: ImageSize | None,
    channels: int | None,
    depth: int | None,
    choose_large_size: SizeChooser | None = None,
) -> ImageFormat:
    """Infer whichever of `size`, `channels` and `depth` is None from the headers of `files`.

    The maximum channel count and bit depth are used, so that no image loses color or precision.
    """
    from nntrain.io.image_decoding import ImageFormat, is_jpeg, read_image_format

    if channels not in (None, 1, 3):
        raise DataError(
            f"{path}: image files have 1 or 3 channels, not {channels}", hint="use arrays in an .npz file instead"
        )
    if size and channels and depth:
        return ImageFormat((size[0], size[1]), channels, depth)
    file_formats = _map_files(read_image_format, files[:1])
    other_files = files[1:]
    if size and (channels or file_formats[0].channels == 3):  # only the depth is unknown, which is 8 for a JPEG
        other_files = [file for file in other_files if not is_jpeg(file.path)]
    file_formats += _map_files(read_image_format, other_files)
    height, width = size or _choose_default_size(
        path, [file_format.size for file_format in file_formats], choose_large_size
    )
    return ImageFormat(
        (height, width),
        channels or max(file_format.channels for file_format in file_formats),
        depth or max(file_format.depth for file_format in file_formats),
    )


def _choose_default_size(path: Path, sizes: list[ImageSize], choose_large_size: SizeChooser | None) -> ImageSize:
    """Return the median height and width of `sizes`.

    Above `_MAX_NATIVE_AREA`, return the result of `choose_large_size`, or else scale them to `_DOWNSCALED_AREA`.
    """
    height, width = np.quantile(sizes, 0.5, axis=0, method="lower").tolist()
    if height * width > _MAX_NATIVE_AREA:
        scale = math.sqrt(_DOWNSCALED_AREA / (height * width))
        downscaled_size = max(1, round(height * scale)), max(1, round(width * scale))
        if not choose_large_size:  # the size for training depends on the model, so this one is not reported
            return downscaled_size
        height, width = choose_large_size(height, width, len(sizes)) or downscaled_size
    if resized_count := sum(size != (height, width) for size in sizes):
        log.info(
            f"{path}: resizing {resized_count:,} of {len(sizes):,} images to {height}x{width}; "
            "set data.size to override"
        )
    return height, width


def decode_images(files: Sequence[ImageFile | None], image_format: ImageFormat, resize: ResizeMode, out: Any) -> Any:
    """Decode each of `files` into its row of the array `out`, and return `out`. None becomes a uniform gray image.

    A file that is listed several times is decoded once.
    """
    from nntrain.io.image_decoding import decode_image

    rows_by_path: dict[Path, list[int]] = {}
    distinct_files = []
    for row, file in enumerate(files):
        if file is None:
            out[row] = np.full(image_format.shape, 1 << (image_format.depth - 1), image_format.dtype)
        elif rows_by_path.setdefault(file.path, [row]) == [row]:
            distinct_files.append(file)
        else:
            rows_by_path[file.path].append(row)

    def decode_file(path: Path) -> None:
        pixels = decode_image(path, image_format, resize)
        for row in rows_by_path[path]:
            out[row] = pixels

    _map_files(decode_file, distinct_files)
    return out


def _build_batch(pixels: Array, files: list[ImageFile], has_labels: bool) -> ImageBatch:
    labels = np.array([file.label for file in files]) if has_labels else None
    return ImageBatch(pixels, labels, np.array([file.name for file in files]))


def _map_files[Result](function: Callable[[Path], Result], files: list[ImageFile]) -> list[Result]:
    """Map `function` over the paths of `files`, on threads if their mean size exceeds `_MAX_SERIAL_FILE_BYTES`.

    Decoding smaller files is GIL-bound.
    """

    def process_file(file: ImageFile) -> Result:
        try:
            return function(file.path)
        except DataError as error:
            if file.describe_cell is None:
                raise
            raise DataError(f"{file.describe_cell()}: {error.message}", hint=error.hint) from error

    sampled_files = files[:: len(files) // _FILE_SIZE_SAMPLE_COUNT + 1]
    file_sizes = [file.path.stat().st_size for file in sampled_files if file.path.is_file()]
    with warnings.catch_warnings():
        # Pillow warns about malformed metadata, and about large images, which `MAX_PIXELS` already limits.
        warnings.filterwarnings("ignore", module="PIL")
        if sum(file_sizes) <= _MAX_SERIAL_FILE_BYTES * len(file_sizes):
            return list(map(process_file, files))
        with ThreadPool(min(_MAX_THREADS, get_core_count())) as executor:
            return list(executor.map(process_file, files))
