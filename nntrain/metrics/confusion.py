"""The `confusion` metric: a matrix for few classes, and for many a summary that grows linearly with their number."""

from typing import Any, TypedDict

import numpy as np

from nntrain.dataset import Array

MAX_MATRIX_CLASSES = 100
MAX_TOP_CONFUSIONS = 100
MIN_BUFFERED_CELLS = 1 << 16


class ConfusionSummary(TypedDict):
    """Weighted row counts. The first three lists have one count for each class."""

    true: list[float]
    predicted: list[float]
    correct: list[float]
    top_confusions: list[list[Any]]  # [true class, predicted class, count] of the largest off-diagonal cells


class ConfusionAccumulator:
    """Accumulates the nonzero cells of one confusion matrix. A cell's index is true * class_count + predicted."""

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count
        self._batches = [(np.zeros(0, np.intp), np.zeros(0))]  # (cells, counts); the first has been merged
        self._buffered_count = 0

    def update(self, true_classes: Array, predicted_classes: Array, weights: Array) -> None:
        cells = true_classes * self.class_count + predicted_classes
        if len(cells) > self.class_count**2:  # counting in a dense matrix is faster than sorting
            weights = np.bincount(cells, weights)
            cells = np.arange(len(weights))
        self._batches.append((cells, weights))
        self._buffered_count += len(cells)
        if self._buffered_count > max(MIN_BUFFERED_CELLS, len(self._batches[0][0])):
            self._merge_batches()

    def merge(self, other: ConfusionAccumulator) -> None:
        """Add the rows of `other`."""
        self._batches += other._batches

    def to_json(self) -> list[list[float]] | ConfusionSummary:
        """Return the (true class, predicted class) matrix, or its summary for more than `MAX_MATRIX_CLASSES`."""
        cells, counts = self._merge_batches()
        if self.class_count > MAX_MATRIX_CLASSES:
            return _summarize_cells(cells, counts, self.class_count)
        matrix = np.bincount(cells, counts, self.class_count**2).reshape(self.class_count, -1)
        return _to_count_list(matrix)

    def _merge_batches(self) -> tuple[Array, Array]:
        cells, counts = map(np.concatenate, zip(*self._batches, strict=True))
        distinct_cells, indices = np.unique(cells, return_inverse=True)
        self._batches = [(distinct_cells, np.bincount(indices, counts))]
        self._buffered_count = 0
        return self._batches[0]


def sum_by_class(true_classes: Array, predicted_classes: Array, weights: Array, class_count: int) -> Array:
    """Return the (3, class_count) total `weights` of the true, the predicted and the correct rows of each class."""
    return np.array(
        [
            np.bincount(true_classes, weights, class_count),
            np.bincount(predicted_classes, weights, class_count),
            np.bincount(true_classes, weights * (true_classes == predicted_classes), class_count),
        ]
    )


def summarize_confusion(confusion: list[list[float]] | ConfusionSummary) -> ConfusionSummary:
    """Return the summary of `confusion`, the value of the metric for one target in either of its forms."""
    if isinstance(confusion, dict):
        return confusion
    counts = np.ravel(confusion)
    cells = np.flatnonzero(counts)
    return _summarize_cells(cells, counts[cells], len(confusion))


def _summarize_cells(cells: Array, counts: Array, class_count: int) -> ConfusionSummary:
    true_classes, predicted_classes = np.divmod(cells, class_count)
    true, predicted, correct = _to_count_list(sum_by_class(true_classes, predicted_classes, counts, class_count))
    errors = np.flatnonzero((true_classes != predicted_classes) & (counts > 0))
    top = errors[np.argsort(-counts[errors], kind="stable")[:MAX_TOP_CONFUSIONS]]
    rows = zip(true_classes[top].tolist(), predicted_classes[top].tolist(), _to_count_list(counts[top]), strict=True)
    return {"true": true, "predicted": predicted, "correct": correct, "top_confusions": [list(row) for row in rows]}


def _to_count_list(counts: Array) -> list[Any]:
    """Return `counts` as nested lists, of integers unless sample weights make a count fractional."""
    return (counts.astype(np.int64) if (counts == np.rint(counts)).all() else counts).tolist()
