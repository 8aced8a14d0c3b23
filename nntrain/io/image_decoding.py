"""Decoding of one image file to an `ImageFormat`. Only this module imports Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.image_resampling import Box, Resampler

MAX_PIXELS = 120_000_000
# An allowlist, because Pillow would otherwise pass a PostScript file to an external program.
_ALLOWED_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
# Pillow resamples other images: a smaller one has less overhead there, and a larger one is not copied.
_MIN_KERNEL_SIDE = 100
_MAX_KERNEL_SIDE = 4096
_UINT8_TO_UINT16_SCALE = 257  # 65535 / 255

_resampler = Resampler()


class ImageFormat(NamedTuple):
    """An image's `size` as (height, width) after EXIF rotation, its `channels` (1 or 3) and bit `depth` (8 or 16)."""

    size: tuple[int, int]
    channels: int
    depth: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, self.channels)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"uint{self.depth}")


def is_jpeg(path: Path) -> bool:
    """Return whether `path` is a readable regular file with the JPEG magic number."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return file.read(3) == b"\xff\xd8\xff"
    return False


def read_image_format(path: Path) -> ImageFormat:
    """Read the format from the header of `path`, without decoding the pixels."""
    with _open_image(path) as image:
        size = (image.height, image.width)
        # Pillow already applies the orientation to a TIFF's size. The PNG override of `getexif` decodes the pixels.
        if image.format != "TIFF":
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in _AXIS_SWAPPING_ORIENTATIONS:
                size = (image.width, image.height)
        return ImageFormat(size, channels=1 if _is_grayscale(image) else 3, depth=16 if _is_16_bit(image) else 8)


def decode_image(path: Path, image_format: ImageFormat, resize_mode: str) -> Array:
    """Decode `path`, apply its EXIF orientation, and return a (height, width, channels) array in `image_format`."""
    with _open_image(path) as image:
        # JPEG decodes much faster at 1/2, 1/4 or 1/8 scale. Twice the output size limits aliasing in the resampling.
        draft_side = 2 * max(image_format.size)
        image.draft(None, (draft_side, draft_side))
        image.load()
        if _is_16_bit(image) and _is_white_zero(image):  # Pillow inverts only images of up to 8 bits
            image = Image.fromarray(np.iinfo(np.uint16).max - np.asarray(image))
        # `ImageOps.exif_transpose` also rewrites the other tags, and fails on the malformed tags of some cameras.
        transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if transpose is not None:
            image = image.transpose(transpose)
        if image.mode == "F" or (image.mode == "I" and not _is_in_uint16_range(np.asarray(image))):
            raise DataError(
                f"{path}: the pixel values are not 8-bit or 16-bit unsigned integers (mode {image.mode!r})",
                hint="save such images as arrays in an .npz file",
            )
        return _convert_image(image, image_format, resize_mode)


def convert_array(pixels: Array, image_format: ImageFormat, resize_mode: str) -> Array:
    """Convert `pixels`, (height, width, 1 or 3) uint8 or (height, width, 1) uint16, to `image_format`."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return _convert_image(image, image_format, resize_mode)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path`, check it against `MAX_PIXELS`, and re-raise Pillow's exceptions in the block as `DataError`."""
    try:
        if not path.is_file() and path.exists():
            raise DataError(f"{path}: not a regular file", hint="remove it from the image directory")
        with Image.open(path, formats=_ALLOWED_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _make_size_error(path, f"the image size {image.width}x{image.height}")
            yield image
    except Image.DecompressionBombError as error:
        raise _make_size_error(path, "the image") from error
    except UnidentifiedImageError as error:
        raise DataError(
            f"{path}: corrupt file or unsupported image format", hint="remove the file, or save it as PNG or JPEG"
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot read this image ({cause})", hint="replace or remove the file") from error


def _make_size_error(path: Path, subject: str) -> DataError:
    return DataError(f"{path}: {subject} exceeds the limit of {MAX_PIXELS:,} pixels", hint="downscale the image")


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _is_white_zero(image: Image.Image) -> bool:
    """Return whether `image` is a TIFF whose PhotometricInterpretation is WhiteIsZero."""
    return image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0


def _is_in_uint16_range(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 65535)


def _is_grayscale(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def _convert_image(image: Image.Image, image_format: ImageFormat, resize_mode: str) -> Array:
    is_16_bit = _is_16_bit(image)
    if is_16_bit:  # Pillow's mode conversions clip at 255
        image = Image.fromarray(np.asarray(image, np.float32))
    else:
        image = _remove_transparency(image)
        mode = "L" if image_format.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    pixels = _resize_image(image, image_format.size, resize_mode)
    if is_16_bit:
        if image_format.depth != 16:
            pixels = pixels / _UINT8_TO_UINT16_SCALE
        pixels = np.rint(pixels).astype(f"uint{image_format.depth}")
    elif image_format.depth == 16:
        pixels = pixels * np.uint16(_UINT8_TO_UINT16_SCALE)
    return pixels if pixels.shape[-1] == image_format.channels else pixels.repeat(image_format.channels, axis=-1)


def _resize_image(image: Image.Image, size: tuple[int, int], resize_mode: str) -> Array:
    """Return the (height, width, channels) pixels of `image`, resized to `size` in the mode `resize_mode`."""
    height, width = size
    if image.size == (width, height):
        return np.atleast_3d(np.asarray(image))
    box = (0.0, 0.0, *image.size)
    if resize_mode != "pad":
        return _resample_box(image, size, _get_center_box(image, width / height) if resize_mode == "crop" else box)
    scale = min(width / image.width, height / image.height)
    scaled_width, scaled_height = (max(1, round(side * scale)) for side in image.size)
    scaled = _resample_box(image, (scaled_height, scaled_width), box)
    padded = np.zeros((height, width, scaled.shape[2]), scaled.dtype)
    top = (height - scaled_height) // 2
    left = (width - scaled_width) // 2
    padded[top : top + scaled_height, left : left + scaled_width] = scaled
    return padded


def _get_center_box(image: Image.Image, aspect_ratio: float) -> Box:
    """Return the largest centered box of `image` whose width divided by its height is `aspect_ratio`."""
    width, height = map(float, image.size)
    if width / height > aspect_ratio:
        width = aspect_ratio * height
    elif width / height < aspect_ratio:
        height = width / aspect_ratio
    left = (image.width - width) / 2
    top = (image.height - height) / 2
    return left, top, left + width, top + height


def _resample_box(image: Image.Image, size: tuple[int, int], box: Box) -> Array:
    """Resample the `box` of `image` bilinearly to `size`. The filter is widened when downsampling, to antialias."""
    if image.mode == "F" or min(image.size) < _MIN_KERNEL_SIDE or max(image.size) > _MAX_KERNEL_SIDE:
        return np.atleast_3d(np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR, box)))
    return _resampler.resample_box(np.atleast_3d(np.asarray(image)), size, box)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Alpha-composite `image` onto white, or onto black if all its non-transparent pixels are white."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() == 255 and image.getbbox() is not None:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return on_white
