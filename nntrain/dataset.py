"""Encoded datasets: the interface between preprocessing and the numerical code."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nntrain.arithmetic import ceil_div

TARGET_CHUNK_ROWS = 1 << 16

Array = NDArray[Any]

NO_GROUP = -1
LAZY_CHUNK_BYTES = 1 << 24

TOKEN_DTYPE = np.dtype([("index", np.int32), ("weight", np.float32)])
"""An n-gram of a text: its index in the concatenated vocabularies of all text columns, and its TF-IDF weight."""


class InputSpec(NamedTuple):
    """Describes the `numeric` and `category_codes` arrays of an `ArrayDataset`.

    `shape` is (features,), or (height, width, channels) for images and signals. `cardinalities` has the number of
    categories in each column of `category_codes`. The network computes (numeric - shift) / scale, with one `shift` and
    `scale` per entry of the last axis of `shape`, so that pixels can be stored as small integers. Both are None if
    `numeric` is already scaled. With `data.scaling: asinh`, a feature whose magnitude exceeds its entry of
    `outlier_limits` is an outlier. `vocabulary_sizes` has the number of n-grams of each column of `tokens`.
    `number_indices` maps the name of each number column to the index of its feature, and `category_indices` that of
    each categorical column to its column of `category_codes`.
    """

    shape: tuple[int, ...]
    cardinalities: tuple[int, ...] = ()
    shift: Array | None = None
    scale: Array | None = None
    outlier_limits: Array | None = None
    vocabulary_sizes: tuple[int, ...] = ()
    columns: InputSpec | None = None  # of the table columns beside an image
    number_indices: Mapping[str, int] = {}
    category_indices: Mapping[str, int] = {}
    has_exposure: bool = False
    bit_depth: int | None = None  # of integer pixels

    @property
    def table_spec(self) -> InputSpec:
        """The spec that describes `category_codes` and `tokens`."""
        return self.columns or self


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """A (rows, columns) array of variable-length cells. Cell i, row by row, is values[offsets[i]:offsets[i + 1]]."""

    values: Array
    offsets: Array  # (rows * columns + 1,) int64, from 0 to len(values)
    column_count: int = 1

    @classmethod
    def from_lengths(cls, values: Array, lengths: Array) -> RaggedArray:
        """Return the consecutive cells of `values` with the (rows, columns) `lengths`."""
        offsets = np.zeros(lengths.size + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets, lengths.shape[1])

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets).reshape(-1, self.column_count)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // self.column_count

    def __getitem__(self, rows: Array) -> RaggedArray:
        """Return a copy of the integer `rows`. A (rows, columns) index selects the rows of each column separately."""
        rows = rows[:, None] if rows.ndim == 1 else rows
        return self.take_cells(rows * self.column_count + np.arange(self.column_count))

    def take_cells(self, cells: Array) -> RaggedArray:
        """Return a copy of the cells whose row-major indices are the (rows, columns) array `cells`."""
        starts = self.offsets[cells]
        lengths = self.offsets[cells + 1] - starts
        shifts = starts.ravel() - (np.cumsum(lengths) - lengths.ravel())
        indices = np.repeat(shifts, lengths.ravel())
        indices += np.arange(len(indices))
        return RaggedArray.from_lengths(self.values[indices], lengths)

    def get_cell(self, row: int, column: int) -> Array:
        cell = row * self.column_count + column
        return self.values[self.offsets[cell] : self.offsets[cell + 1]]


class LazyArray(ABC):
    """The pixels of images that are not in memory. Indexing its rows returns a NumPy array."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.ndim = len(shape)
        self.dtype = dtype
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize

    @abstractmethod
    def read_rows(self, rows: Array) -> Array:
        """Return a copy of the integer `rows`."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    @property
    def chunk_row_count(self) -> int:
        """The rows in about `LAZY_CHUNK_BYTES`, as a power of two, which fills whole tiles."""
        return 1 << (LAZY_CHUNK_BYTES // self.row_bytes).bit_length()

    def reshape(self, *shape: int) -> Self:
        """Return a view of the same rows with another `shape`."""
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape  # resolves -1
        view = object.__new__(type(self))
        vars(view).update(vars(self), shape=shape, ndim=len(shape))
        return view

    def __getitem__(self, index: Array | slice | tuple[Array, slice]) -> Array:
        """Return a copy of `index`: rows, or (rows, columns). At most one chunk of unselected columns is in memory."""
        if isinstance(index, tuple):
            rows, columns = index
            return np.concatenate([chunk[:, columns].copy() for chunk in self.iter_chunks(rows)])
        return self.read_rows(np.arange(*index.indices(len(self))) if isinstance(index, slice) else index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def iter_chunks(self, rows: Array | None = None) -> Iterator[Array]:
        """Yield `rows`, by default all, in at least one chunk."""
        rows = np.arange(len(self)) if rows is None else rows
        return map(self.read_rows, np.split(rows, range(self.chunk_row_count, len(rows), self.chunk_row_count)))


def concatenate_rows(arrays: Sequence[Any]) -> Any:
    """Concatenate `arrays` along their rows. They are all NumPy arrays, or all instances of `RaggedArray`."""
    if not isinstance(arrays[0], RaggedArray):
        return np.concatenate(arrays)
    values = np.concatenate([array.values for array in arrays])
    return RaggedArray.from_lengths(values, np.concatenate([array.lengths for array in arrays]))


class Dataset(Protocol):
    """A sequence of encoded rows, held in memory or streamed from disk."""

    def __len__(self) -> int: ...

    def iter_chunks(self, shuffle_rng: np.random.Generator | None = None, /) -> Iterator[ArrayDataset]:
        """Yield every row exactly once, in order or shuffled by `shuffle_rng`.

        The same generator state yields the same chunks.
        """

    def take(self, indices: Array, /) -> Dataset:
        """Return the subset of rows at `indices`, which must be ascending and in range(len(self))."""


@dataclass(frozen=True, eq=False)
class ArrayDataset:
    """An in-memory dataset of the rows `row_indices` of C-contiguous arrays, which several splits can share."""

    numeric: Array  # (n, prod(InputSpec.shape)) finite float32, float64, uint8 or uint16
    category_codes: Array  # (n, len(InputSpec.cardinalities)) int32; -1 for a category unseen in training
    targets: Array | None  # (n, target_count) float64
    weights: Array | None  # (n,) float64 sample weights, not normalized
    row_indices: Array  # int64 indices into the other arrays
    tokens: RaggedArray | None = None  # (n, len(InputSpec.vocabulary_sizes)) cells of TOKEN_DTYPE
    texts: RaggedArray | None = None  # the start of each cell of `tokens` in UTF-8, for display
    column_features: Array | None = None  # (n, InputSpec.columns.shape[0]) floats, if `numeric` is an image
    log_exposures: Array | None = None  # (n, 1) float64. With `InputSpec.has_exposure`, None is an exposure of 1
    groups: Array | None = None  # (n,) int64, for training images: equal for copies and in a data.group, or NO_GROUP

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], row_indices: Array) -> ArrayDataset:
        """Return the dataset whose `get_arrays` returns `arrays`."""
        defaults: dict[str, Any] = {"targets": None, "weights": None}
        return cls(**defaults | arrays, row_indices=row_indices)

    def drop_image(self) -> ArrayDataset:
        """Return the table columns of these rows, as `InputSpec.columns` describes them."""
        assert self.column_features is not None
        return replace(self, numeric=self.column_features, column_features=None)

    def get_arrays(self) -> dict[str, Any]:
        """Return each field that has one entry per row by name, unless it is None."""
        names = (field.name for field in fields(self) if field.name != "row_indices")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self.row_indices)

    def iter_chunks(self, shuffle_rng: np.random.Generator | None = None) -> Iterator[ArrayDataset]:
        yield self if shuffle_rng is None else replace(self, row_indices=shuffle_rng.permutation(self.row_indices))

    def take(self, indices: Array) -> ArrayDataset:
        return replace(self, row_indices=self.row_indices[indices])


@dataclass(frozen=True, eq=False)
class LazyDataset:
    """A dataset of images that are read in chunks. It yields the same rows in the same order as `rows` would."""

    rows: ArrayDataset  # whose `numeric` is a `LazyArray`

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def chunk_row_count(self) -> int:
        assert isinstance(self.rows.numeric, LazyArray)
        return self.rows.numeric.chunk_row_count

    def iter_chunks(self, shuffle_rng: np.random.Generator | None = None) -> Iterator[ArrayDataset]:
        [rows] = self.rows.iter_chunks(shuffle_rng)
        for start in range(0, len(rows), self.chunk_row_count):
            yield copy_rows(replace(rows, row_indices=rows.row_indices[start : start + self.chunk_row_count]))

    def take(self, indices: Array) -> LazyDataset:
        return LazyDataset(self.rows.take(indices))

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap_if_lazy, (self.rows,)


def wrap_if_lazy(rows: ArrayDataset) -> Dataset:
    """Return `rows` as a dataset whose chunks are in memory."""
    return LazyDataset(rows) if isinstance(rows.numeric, LazyArray) else rows


def drop_images(dataset: Dataset) -> ArrayDataset:
    """Return the table columns of `dataset`, whose inputs are an image and other columns."""
    if isinstance(dataset, LazyDataset):
        return dataset.rows.drop_image()
    return concatenate_chunks([copy_rows(chunk.drop_image()) for chunk in dataset.iter_chunks()])


def gather_rows(dataset: Dataset, indices: Array) -> ArrayDataset:
    """Return an in-memory copy of the rows of `dataset` at the ascending `indices`."""
    return concatenate_chunks(list(dataset.take(indices).iter_chunks()))


def sample_dataset(dataset: Dataset, max_row_count: int) -> ArrayDataset:
    """Return an in-memory copy of at most `max_row_count` evenly spaced rows of `dataset`."""
    return gather_rows(dataset, np.arange(0, len(dataset), ceil_div(len(dataset), max_row_count)))


def copy_rows(dataset: ArrayDataset) -> ArrayDataset:
    """Return a copy of `dataset` whose arrays contain only the rows `dataset.row_indices`."""
    arrays = {name: array[dataset.row_indices] for name, array in dataset.get_arrays().items()}
    return ArrayDataset.from_arrays(arrays, np.arange(len(dataset)))


def concatenate_chunks(chunks: Sequence[ArrayDataset]) -> ArrayDataset:
    """Copy the selected rows of all `chunks` into one dataset."""
    if len(chunks) == 1:
        return copy_rows(chunks[0])
    arrays = {
        name: concatenate_rows([getattr(chunk, name)[chunk.row_indices] for chunk in chunks])
        for name in chunks[0].get_arrays()
    }
    return ArrayDataset.from_arrays(arrays, np.arange(sum(map(len, chunks))))


def select_target_rows(dataset: ArrayDataset, target_index: int) -> ArrayDataset:
    """Return the rows of `dataset` that have the target `target_index`, without the other targets."""
    assert dataset.targets is not None
    values = dataset.targets[:, target_index]
    rows = dataset.row_indices[~np.isnan(values[dataset.row_indices])]
    return replace(dataset, targets=np.ascontiguousarray(values[:, None]), row_indices=rows)


def select_from_mask(mask: Array, indices: Array) -> Array:
    """Return a mask with the shape of `mask` that is true only at `np.flatnonzero(mask)[indices]`."""
    is_selected = np.zeros(np.count_nonzero(mask), bool)
    is_selected[indices] = True
    result = np.zeros_like(mask)
    result[mask] = is_selected
    return result


def find_unique(values: ArrayLike) -> Array:
    """Return `np.unique(values)`. Requesting counts selects a sort, which is faster, and does not import numpy.ma."""
    return np.unique(values, return_counts=True)[0]


def iter_weighted_targets(dataset: Dataset) -> Iterator[tuple[Array, Array]]:
    """Yield the (rows, targets) encoded targets and the (rows,) sample weights of `dataset`, in chunks."""
    for chunk in dataset.iter_chunks():
        assert chunk.targets is not None
        for start in range(0, len(chunk), TARGET_CHUNK_ROWS):
            rows = chunk.row_indices[start : start + TARGET_CHUNK_ROWS]
            yield chunk.targets[rows], np.ones(len(rows)) if chunk.weights is None else chunk.weights[rows]


def compute_target_moments(dataset: Dataset) -> tuple[Array, Array]:
    """Return the weighted (targets,) mean and mean square of the observed encoded targets of `dataset`."""
    sums = sum(
        weights @ np.nan_to_num([~np.isnan(encoded), encoded, encoded**2])
        for encoded, weights in iter_weighted_targets(dataset)
    )
    total_weight, first_moment, second_moment = np.asarray(sums)
    return first_moment / total_weight, second_moment / total_weight
