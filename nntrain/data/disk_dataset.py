"""Encoded datasets that exceed memory. Rows are written once to temporary files and read back in shuffled chunks."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, Any

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import (
    NO_GROUP,
    Array,
    ArrayDataset,
    Dataset,
    LazyDataset,
    RaggedArray,
    concatenate_chunks,
    concatenate_rows,
    copy_rows,
    select_from_mask,
    wrap_if_lazy,
)
from nntrain.errors import WriteError
from nntrain.io.limits import should_load_into_memory

CHUNK_BYTES = 16 << 20
MAX_COLLECTED_PIXEL_BYTES = 64 << 20  # lower than for training images, because collecting them makes a copy
SEGMENTS_PER_CHUNK = 256  # a segment is a range of consecutive rows, read with one system call per array


class SpillFile:
    """Stores the rows of one array in an anonymous temporary file, which the OS deletes even after a crash."""

    def __init__(self, file: IO[bytes], template: Array) -> None:
        self.file = file
        self.template = np.empty((1, *template.shape[1:]), template.dtype)
        self.row_count = 0

    @property
    def byte_count(self) -> int:
        return self.row_count * self.template.nbytes

    def append_rows(self, array: Array) -> None:
        self.file.write(array.reshape(-1).data)
        self.file.flush()
        self.row_count += len(array)

    def read_segments(self, segments: list[range]) -> Array:
        """Return the concatenated rows of `segments`. Unlike mmap, preadv needs no address space."""
        array = np.empty((sum(map(len, segments)), *self.template.shape[1:]), self.template.dtype)
        offset = 0
        for segment in segments:
            destination = array[offset : offset + len(segment)]
            if destination.size:
                os.preadv(self.file.fileno(), [destination.data], segment.start * self.template.nbytes)
            offset += len(segment)
        return array


class RaggedSpillFile:
    """Stores the rows of one `RaggedArray`: its values, and the (start, stop) indices of each cell in those values."""

    def __init__(self, values_file: IO[bytes], spans_file: IO[bytes], template: RaggedArray) -> None:
        self.values = SpillFile(values_file, template.values)
        self.spans = SpillFile(spans_file, np.empty((0, template.column_count, 2), np.int64))

    @property
    def byte_count(self) -> int:
        return self.values.byte_count + self.spans.byte_count

    def append_rows(self, array: RaggedArray) -> None:
        spans = np.column_stack([array.offsets[:-1], array.offsets[1:]]) + self.values.row_count
        self.spans.append_rows(spans.reshape(-1, array.column_count, 2))
        self.values.append_rows(array.values)

    def read_segments(self, segments: list[range]) -> RaggedArray:
        segment_spans = [self.spans.read_segments([segment]) for segment in segments]
        values = self.values.read_segments([range(spans[0, 0, 0], spans[-1, -1, 1]) for spans in segment_spans])
        return RaggedArray.from_lengths(values, np.diff(np.concatenate(segment_spans))[..., 0])


class SpillFiles:
    """Stores each array of a dataset in temporary files."""

    def __init__(self) -> None:
        self.files: dict[str, SpillFile | RaggedSpillFile] = {}
        self._row_count = 0
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(suppress(OSError))  # on a full disk, close() repeats the failed flush
        weakref.finalize(self, self._exit_stack.close)

    def append_chunk(self, chunk: ArrayDataset) -> None:
        """Append all rows of the arrays of `chunk`, including those that `chunk.row_indices` does not select."""
        try:
            for name, array in chunk.get_arrays().items():
                if name not in self.files:
                    self.files[name] = self._create_spill_file(array)
                self.files[name].append_rows(array)
        except OSError as error:
            raise WriteError(
                f"cannot write the encoded rows to the temporary directory {tempfile.gettempdir()}: {error.strerror}",
                hint="set TMPDIR to a directory with enough free disk space",
            ) from None
        self._row_count += len(chunk.numeric)

    def _create_spill_file(self, template: Array | RaggedArray) -> SpillFile | RaggedSpillFile:
        def open_file() -> IO[bytes]:
            return self._exit_stack.enter_context(tempfile.TemporaryFile())

        if isinstance(template, RaggedArray):
            return RaggedSpillFile(open_file(), open_file(), template)
        return SpillFile(open_file(), template)

    @property
    def row_bytes(self) -> int:
        """The mean size of a row."""
        return ceil_div(sum(file.byte_count for file in self.files.values()), self._row_count)

    def read_segments(self, segments: list[range]) -> dict[str, Any]:
        """Return the concatenated rows of `segments` for each array."""
        return {name: file.read_segments(segments) for name, file in self.files.items()}


@dataclass(frozen=True, eq=False)
class DiskDataset:
    """A dataset of the rows in `spill_files` that `row_mask` selects."""

    spill_files: SpillFiles
    row_mask: Array

    def __len__(self) -> int:
        return int(np.count_nonzero(self.row_mask))

    def iter_chunks(self, shuffle: np.random.Generator | None = None) -> Iterator[ArrayDataset]:
        """Yield every selected row once, in file order or shuffled by `shuffle`.

        A shuffled chunk has one segment from each of up to `SEGMENTS_PER_CHUNK` equal regions of the file, so every
        chunk of a sorted file is representative.
        """
        row_count = len(self.row_mask)
        row_bytes = self.spill_files.row_bytes
        segment_length = max(1, CHUNK_BYTES // SEGMENTS_PER_CHUNK // row_bytes)
        segments_per_chunk = max(1, min(SEGMENTS_PER_CHUNK, 4 * CHUNK_BYTES // row_bytes))
        chunk_count = ceil_div(row_count, segment_length * segments_per_chunk)
        starts = np.arange(chunk_count * segments_per_chunk) * segment_length
        if shuffle is None:
            starts_by_chunk = starts.reshape(-1, segments_per_chunk)
        else:
            starts_by_chunk = shuffle.permuted(starts.reshape(segments_per_chunk, -1), axis=1).T
        for chunk_starts in starts_by_chunk.tolist():
            segments = [
                range(start, min(start + segment_length, row_count))
                for start in chunk_starts
                if self.row_mask[start : start + segment_length].any()
            ]
            if not segments:
                continue
            chunk_mask = np.concatenate([self.row_mask[segment.start : segment.stop] for segment in segments])
            row_indices = np.flatnonzero(chunk_mask)
            if shuffle is not None:
                row_indices = shuffle.permutation(row_indices)
            yield ArrayDataset.from_arrays(self.spill_files.read_segments(segments), row_indices)

    def take(self, indices: Array) -> Dataset:
        """Return the rows at `indices`. A subset of up to `CHUNK_BYTES` is loaded into memory, to avoid file scans."""
        subset = replace(self, row_mask=select_from_mask(self.row_mask, indices))
        if 0 < len(subset) * self.spill_files.row_bytes <= CHUNK_BYTES:
            return load_into_memory(subset)
        return subset


def spill_to_disk(chunks: Iterable[ArrayDataset]) -> DiskDataset:
    """Write `chunks` to temporary files, and return the dataset of their selected rows."""
    spill_files = SpillFiles()
    row_masks = []
    for chunk in chunks:
        if len(chunk.numeric):
            spill_files.append_chunk(chunk)
            row_mask = np.zeros(len(chunk.numeric), bool)
            row_mask[chunk.row_indices] = True
            row_masks.append(row_mask)
    return DiskDataset(spill_files, np.concatenate(row_masks))


def load_into_memory(dataset: Dataset) -> ArrayDataset:
    if isinstance(dataset, ArrayDataset):
        return dataset
    # Each chunk is compacted as it is read, so that unselected rows do not accumulate in memory.
    return concatenate_chunks([copy_rows(chunk) for chunk in dataset.iter_chunks()])


def get_file_row_indices(dataset: Dataset) -> Array:
    """Return the zero-based index of each row of `dataset` in its source file."""
    if isinstance(dataset, DiskDataset):
        return np.flatnonzero(dataset.row_mask)
    return (dataset.rows if isinstance(dataset, LazyDataset) else next(dataset.iter_chunks())).row_indices


def concatenate_datasets(first: Dataset, second: Dataset) -> Dataset:
    """Concatenate `first` and `second`. If only `first` has weights or groups, `second` gets 1 and `NO_GROUP`."""
    first_rows, second_rows = (part.rows if isinstance(part, LazyDataset) else part for part in (first, second))
    if isinstance(first_rows, ArrayDataset) and first_rows.numeric is getattr(second_rows, "numeric", None):
        row_indices = np.append(get_file_row_indices(first), get_file_row_indices(second))
        return wrap_if_lazy(replace(first_rows, row_indices=row_indices))  # two splits of one file need no copy
    arrays = next(first.iter_chunks()).get_arrays()
    fill_values = {name: value for name, value in {"weights": 1.0, "groups": NO_GROUP}.items() if name in arrays}

    def fill_missing_arrays(chunk: ArrayDataset) -> ArrayDataset:
        defaults = {name: np.full(len(chunk.numeric), value) for name, value in fill_values.items()}
        return ArrayDataset.from_arrays(defaults | chunk.get_arrays(), chunk.row_indices)

    return collect_chunks(fill_missing_arrays(chunk) for dataset in (first, second) for chunk in dataset.iter_chunks())


def collect_chunks(chunks: Iterator[ArrayDataset], keep_file_indices: bool = False) -> Dataset:
    """Return the rows of all `chunks` as one dataset: in memory if they fit, and otherwise on disk.

    With `keep_file_indices`, `chunks` are consecutive row ranges of a file, and each row keeps its index in that file.
    """
    buffered_chunks = []
    buffered_bytes = 0
    for chunk in chunks:
        buffered_chunks.append(chunk)
        buffered_bytes += sum(array.nbytes for array in chunk.get_arrays().values())
        is_too_large = not should_load_into_memory(2 * buffered_bytes)  # concatenation makes a copy
        if chunk.numeric.dtype.kind == "u" and (is_too_large or buffered_bytes > MAX_COLLECTED_PIXEL_BYTES):
            return _cache_pixels(chain(buffered_chunks, chunks), chunk.numeric, keep_file_indices)
        if is_too_large:
            return spill_to_disk(chain(buffered_chunks, chunks))
    return _join_chunks(buffered_chunks, keep_file_indices)


def _cache_pixels(chunks: Iterable[ArrayDataset], template: Array, keep_file_indices: bool) -> LazyDataset:
    """Write the pixels of `chunks`, whose rows are like those of `template`, to disk. Join their other arrays."""
    from nntrain.io.disk_array import DiskArray

    pixels: Any = DiskArray((0, template.shape[1]), template.dtype)
    other_arrays = []
    for chunk in chunks:
        rows = chunk if keep_file_indices else copy_rows(chunk)
        pixels.append_rows(rows.numeric)
        other_arrays.append(replace(rows, numeric=rows.numeric[:, :0].copy()))
    return LazyDataset(replace(_join_chunks(other_arrays, keep_file_indices), numeric=pixels))


def _join_chunks(chunks: list[ArrayDataset], keep_file_indices: bool) -> ArrayDataset:
    if len(chunks) == 1:
        return chunks[0]
    if not keep_file_indices:
        return concatenate_chunks(chunks)
    offsets = np.cumsum([0, *(len(chunk.numeric) for chunk in chunks[:-1])])
    row_indices = [chunk.row_indices + offset for chunk, offset in zip(chunks, offsets, strict=True)]
    arrays = {name: concatenate_rows([getattr(chunk, name) for chunk in chunks]) for name in chunks[0].get_arrays()}
    return ArrayDataset.from_arrays(arrays, np.concatenate(row_indices))
