import numpy as np
import pytest
import sklearn.metrics

from nntrain.metrics.confusion import MAX_TOP_CONFUSIONS, ConfusionAccumulator, summarize_confusion


@pytest.mark.parametrize("class_count", [3, 100, 101, 400])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_batches_accumulate_to_the_matrix_or_its_summary(class_count, is_weighted, monkeypatch):
    monkeypatch.setattr("nntrain.metrics.confusion.MIN_BUFFERED_CELLS", 50)
    rng = np.random.default_rng(class_count)
    true, predicted = rng.integers(0, class_count, (2, 3000))
    weights = rng.integers(0, 8, 3000) / 4 if is_weighted else np.ones(3000)
    accumulator = ConfusionAccumulator(class_count)
    for rows in np.array_split(np.arange(3000), 20):
        accumulator.update(true[rows], predicted[rows], weights[rows])
    confusion = accumulator.to_json()

    matrix = sklearn.metrics.confusion_matrix(true, predicted, labels=range(class_count), sample_weight=weights)
    summary = summarize_confusion(matrix.tolist())
    assert confusion == (matrix.tolist() if class_count <= 100 else summary)
    assert summary["true"] == matrix.sum(1).tolist()
    assert summary["predicted"] == matrix.sum(0).tolist()
    assert summary["correct"] == matrix.diagonal().tolist()
    np.fill_diagonal(matrix, 0)
    largest_counts = np.sort(matrix[matrix > 0])[::-1][:MAX_TOP_CONFUSIONS].tolist()
    assert [count for *_, count in summary["top_confusions"]] == largest_counts
    assert [matrix[row, column] for row, column, _ in summary["top_confusions"]] == largest_counts
