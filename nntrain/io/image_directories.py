"""Discovery of the image files under a directory, with their order and class labels."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nntrain.errors import DataError
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, Cells, TextColumn

log = logging.getLogger("nntrain")

# HEIC and DICOM cannot be decoded. They are listed so that such a file raises an error instead of being skipped.
_IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2", ".tga"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".dcm"}
)
_IGNORED_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"})


class ImageFile(NamedTuple):
    """An image file. `name` is relative to the listed directory, and `label` is None outside a class directory."""

    path: Path
    name: str
    label: str | None
    describe_cell: Callable[[], str] | None = None  # returns the location of the table cell that lists the file


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def is_image_path(cell: str) -> bool:
    """Return whether the text `cell` ends with an image suffix."""
    return cell[cell.rfind(".") :].lower() in _IMAGE_SUFFIXES


def has_image_paths(cells: Cells) -> bool:
    """Return whether most of a sample of the non-empty `cells` end with an image suffix."""
    if not isinstance(cells, TextColumn):
        return False
    sample = [cell for cell in cells.sample if cell not in NUMERIC_MISSING_MARKERS] or cells.labels.names[1:61]
    return 2 * sum(map(is_image_path, sample)) > len(sample)


def contains_images(directory: Path) -> bool:
    """Return whether `directory` or any of its descendants contains an image file."""
    return any(map(has_image_suffix, walk_files(directory)))


def list_images(path: Path, labeled: bool) -> list[ImageFile]:
    """List the images under `path` in natural sort order. With `labeled`, skip those outside a class directory."""
    if not path.is_dir():
        return [ImageFile(path, normalize_file_name(path.name), None)]
    root = find_dataset_root(path)
    directories, top_level_files = list_directory(root)
    files_by_label: dict[str | None, list[Path]] = {None: top_level_files}
    for directory in directories:
        files = files_by_label.setdefault(normalize_file_name(directory.name), [])
        files.extend(walk_files(directory, (root.resolve(),)))
    prefix_length = len(path.parts)
    images = [
        ImageFile(file, normalize_file_name("/".join(file.parts[prefix_length:])), label)
        for label, files in files_by_label.items()
        for file in files
        if has_image_suffix(file)
    ]
    if not images:
        raise DataError(
            f"{path}: no images found", hint="specify a data file, or one directory of PNG or JPEG files per class"
        )
    if other_files := [file for files in files_by_label.values() for file in files if not has_image_suffix(file)]:
        example = normalize_file_name(other_files[0].name)
        log.info("%s: skipped files that are not images (%d, such as %s)", path, len(other_files), example)
    if not labeled:
        return images
    return _drop_unlabeled_images(path, images, {label for label in files_by_label if label is not None})


def _drop_unlabeled_images(path: Path, images: list[ImageFile], class_names: set[str]) -> list[ImageFile]:
    """Return the labeled `images`, or all if none is labeled. Warn about dropped images and empty `class_names`."""
    labeled_images = [image for image in images if image.label is not None]
    if not labeled_images:
        return images
    if dropped_count := len(images) - len(labeled_images):
        log.warning(
            "%s: skipped images outside the class directories (%d, such as %s)", path, dropped_count, images[0].name
        )
    if empty_classes := class_names - {image.label for image in labeled_images}:
        log.warning("%s: no images in the class directories %s", path, ", ".join(sorted(empty_classes)))
    return labeled_images


def find_dataset_root(directory: Path) -> Path:
    """Return the dataset root under `directory`, skipping the single-child directories of an extracted archive."""
    subdirectories, _ = list_directory(directory)
    if len(subdirectories) != 1:
        return directory
    child = subdirectories[0]
    if has_only_subdirectories(directory) and has_only_subdirectories(child):
        return child if child.is_symlink() else find_dataset_root(child)
    return directory


def has_only_subdirectories(directory: Path) -> bool:
    """Return whether `directory` directly contains subdirectories and no image files."""
    subdirectories, files = list_directory(directory)
    return bool(subdirectories) and not any(map(has_image_suffix, files))


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory` recursively, following symbolic links except those to one of `ancestors`."""
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    subdirectories, files = list_directory(directory)
    yield from files
    for subdirectory in subdirectories:
        yield from walk_files(subdirectory, (*ancestors, resolved))


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the subdirectories and the files of `directory` in natural sort order, except hidden and system files."""
    try:
        with os.scandir(directory) as scan:
            entries = [
                entry for entry in scan if not entry.name.startswith(".") and entry.name.lower() not in _IGNORED_NAMES
            ]
        entries.sort(key=lambda entry: _get_natural_sort_key(entry.name))
        subdirectories = [directory / entry.name for entry in entries if entry.is_dir()]
        files = [directory / entry.name for entry in entries if not entry.is_dir()]
    except OSError as error:
        raise DataError(f"{directory}: cannot list this directory: {error.strerror}") from error
    return subdirectories, files


def _get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a case-insensitive key that compares digits in `name` numerically, so that 2.png precedes 10.png."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), name.casefold()), name


def normalize_file_name(name: str) -> str:
    """Escape undecodable bytes in `name` and convert it to NFC, because macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
