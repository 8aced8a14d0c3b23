"""Detects a dataset that is already split into training, validation and test directories or files."""

import re
from collections.abc import Collection
from pathlib import Path

from nntrain.errors import DataError
from nntrain.io.image_directories import (
    contains_images,
    find_dataset_root,
    has_image_suffix,
    has_only_subdirectories,
    list_directory,
    normalize_file_name,
)
from nntrain.io.table import format_names
from nntrain.patterns import compile_lazily

_ARRAY_FILE_PATTERN = compile_lazily(r"images.idx\d-ubyte(\.gz)?$|\.npz$|\.h5$")
# These words identify a split on their own.
_SPLIT_KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "t10k"},
}
# These patterns match the start of a word, and only assign roles to directories that their layout identifies as splits.
_ROLE_PATTERNS = {
    "train": compile_lazily(r"\btrain"),
    "validation": compile_lazily(r"\b(e?val|dev)"),
    "test": compile_lazily(r"\b(test|h[eo]ld ?out|unlabel|pred(ict|\b))"),
}


def find_split_directories(path: Path, labels: Collection[str] = (), is_strict: bool = True) -> dict[str, Path]:
    """Return the "train", "validation" and "test" paths under `path`, or {} if `path` is not a pre-split dataset.

    Each split is a directory of class directories, or an array file such as those of MNIST. Sibling directories with
    the same subdirectories are splits, unless their own names are known class `labels`. If their roles are ambiguous,
    raise a `DataError`, or return {} without `is_strict`.
    """
    if not path.is_dir():
        return {}
    directories, files = list_directory(find_dataset_root(path))
    if not directories:
        array_files = [file for file in files if _ARRAY_FILE_PATTERN.search(file.name) and not _has_gzipped_copy(file)]
        if any(map(has_image_suffix, files)):
            return {}
        parquet_files = [file for file in files if file.suffix == ".parquet"]
        # Parquet files are the parts of one table, unless their names have two roles.
        has_parquet_splits = len(set(map(_infer_role, parquet_files)) - {None}) > 1
        return _match_keywords(path, array_files or (parquet_files if has_parquet_splits else []))
    splits = _match_keywords(path, directories)
    if not splits and sum(normalize_file_name(directory.name) in labels for directory in directories) > 1:
        return {}
    siblings = _find_siblings_with_same_classes(directories)
    splits = _assign_roles([directory for directory in siblings if directory not in splits.values()], splits)
    if "train" in splits and len(splits) > 1:
        return splits
    if siblings and is_strict:
        raise _make_ambiguous_roles_error(path, siblings)
    return {}


def _match_keywords(path: Path, entries: list[Path]) -> dict[str, Path]:
    """Return the `entries` of `path` that `_SPLIT_KEYWORDS` identify as splits, or {} without a training split."""
    candidates: dict[str, list[Path]] = {}
    for entry in entries:
        words = set(re.findall("t10k|[a-z]+", entry.name.lower()))
        if split := next((split for split, keywords in _SPLIT_KEYWORDS.items() if words & keywords), None):
            candidates.setdefault(split, []).append(entry)
    if "train" not in candidates:
        return {}
    if (train := candidates["train"][0]).is_dir():
        # A directory of images named `train` whose siblings are class directories is also a class.
        are_all_splits = sum(map(len, candidates.values())) == len(entries)
        if len(candidates) == 1 or not (are_all_splits or (has_only_subdirectories(train) and "=" not in train.name)):
            return {}
    for split, matches in candidates.items():
        if len(matches) > 1:
            raise DataError(
                f"{path}: {matches[0].name} and {matches[1].name} both match the {split} split",
                hint="specify the path of one of them",
            )
    return {split: candidates[split][0] for split in _SPLIT_KEYWORDS if split in candidates}


def _find_siblings_with_same_classes(directories: list[Path]) -> list[Path]:
    """Return those of `directories` that their layout identifies as splits: at least two, or none.

    Beside a training directory, a split has mostly its classes, or has the name of a split. Without a training
    directory, all of `directories` must share two classes. `cat/train` and `cat/test` are not classes.
    """
    train = next((directory for directory in directories if _infer_role(directory) == "train"), None)
    classes = _list_classes(train or directories[0])
    if len(directories) < 2 or len(classes) < 2:
        return []
    if train is None:
        classes = classes.difference(*_SPLIT_KEYWORDS.values())
        return directories if all(len(classes & _list_classes(other)) > 1 for other in directories) else []

    def is_split(directory: Path) -> bool:
        own_classes = _list_classes(directory)
        return bool(_infer_role(directory)) or len(own_classes & classes) > len(own_classes - classes)

    siblings = list(filter(is_split, directories))
    return siblings if len(siblings) > 1 else []


def _assign_roles(directories: list[Path], splits: dict[str, Path]) -> dict[str, Path]:
    """Return `splits` with `directories` in the free roles: by name, and by elimination if only one remains."""
    splits = dict(splits)
    for role in _ROLE_PATTERNS:
        matches = [directory for directory in directories if _infer_role(directory) == role]
        if len(matches) == 1 and (role == "test" or _list_classes(matches[0])):  # only a test split may be unlabeled
            splits.setdefault(role, matches[0])
    remaining = [directory for directory in directories if directory not in splits.values()]
    if len(remaining) == 1 and _infer_role(remaining[0]) != "train":
        splits.setdefault("test" if "train" in splits else "train", remaining[0])
    return splits


def _infer_role(directory: Path) -> str | None:
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", directory.name)).lower()
    return next((role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(words)), None)


def _list_classes(directory: Path) -> set[str]:
    """Return the case-folded names of the subdirectories of `directory` that contain images."""
    subdirectories, _ = list_directory(find_dataset_root(directory))
    return {normalize_file_name(child.name).casefold() for child in subdirectories if contains_images(child)}


def _has_gzipped_copy(file: Path) -> bool:
    return file.with_name(f"{file.name}.gz").exists()


def _make_ambiguous_roles_error(path: Path, directories: list[Path]) -> DataError:
    names = format_names(directory.name for directory in directories)
    classes = format_names(sorted(_list_classes(directories[0])), 3)
    return DataError(
        f"{path}: the directories {names} have the same subdirectories ({classes}), so they appear to be splits, but "
        "their names do not identify their roles",
        hint=f"set each split, as in data.train={directories[0]} data.test={directories[1]}, "
        "or if the directories are classes, list them in data.classes",
    )
