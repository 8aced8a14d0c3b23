"""With many classes, no array has a size of classes x classes, or of all rows x classes."""

from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.config.defaults.tables import choose_table_defaults
from nntrain.dataset import InputSpec
from nntrain.model.member import Member
from tests.commands import run_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")
CLASS_COUNT = 120
ROW_COUNT = 1200


def make_class_table():
    rng = np.random.default_rng(0)
    classes = np.arange(ROW_COUNT) % CLASS_COUNT
    inputs = {f"x{index}": rng.normal(rng.normal(size=CLASS_COUNT)[classes], 0.3) for index in range(4)}
    return inputs | {"y": np.array([f"class {chr(0x4E00 + index)}" for index in classes])}


def fit_linear_ensemble():
    config = {
        "data": {"train": make_class_table(), "target": "y", "task": "classification", "validation": 0},
        "model": {"layers": [], "ensemble": 5, "bagging": True, "calibrate": False},
        "training": {"epochs": 2},
    }
    return nntrain.fit(config)


def test_out_of_fold_metrics_are_computed_in_blocks(monkeypatch):
    expected = fit_linear_ensemble().validation_metrics
    monkeypatch.setattr("nntrain.model.out_of_fold.MAX_PREDICTED_LOGITS", 100 * CLASS_COUNT)
    monkeypatch.setattr("nntrain.runs.load.MAX_BLOCK_LOGITS", 100 * CLASS_COUNT)
    monkeypatch.setattr("nntrain.model.out_of_fold.MIN_SAMPLE_ROWS", 1)
    row_counts = []
    predict_logits = Member.predict_logits

    def record_row_count(member, dataset):
        row_counts.append(len(dataset))
        return predict_logits(member, dataset)

    monkeypatch.setattr(Member, "predict_logits", record_row_count)
    metrics = fit_linear_ensemble().validation_metrics
    assert 0 < max(row_counts) <= 100
    assert metrics.pop("confusion") == expected.pop("confusion")
    assert metrics == pytest.approx(expected, rel=1e-5)


def test_confusion_summary_matches_predictions_in_several_batches():
    table = make_class_table()
    model = fit_linear_ensemble()
    columns = model.predict(table)
    labels = model.head.class_labels
    is_correct = columns["prediction"] == table["y"]
    confusion = model.evaluate(table)["confusion"]
    assert confusion["true"] == [ROW_COUNT // CLASS_COUNT] * CLASS_COUNT
    assert confusion["correct"] == [np.sum(is_correct & (table["y"] == label)) for label in labels]
    np.testing.assert_allclose(sum(columns[f"probability_{label}"] for label in labels), 1)
    model.save("model.h5")
    true_class, predicted_class, _ = model.validation_metrics["confusion"]["top_confusions"][0]
    lines = run_cli("eval", "model.h5").out.splitlines()
    assert any(labels[true_class] in line and labels[predicted_class] in line for line in lines)


@pytest.mark.parametrize(
    ("max_probabilities", "probability_count"), [(ROW_COUNT * CLASS_COUNT, CLASS_COUNT), (1000, 0)]
)
def test_cross_validation_omits_too_many_probabilities(max_probabilities, probability_count, monkeypatch):
    monkeypatch.setattr("nntrain.runs.prediction_files.MAX_PROBABILITIES", max_probabilities)
    write_csv("classes.csv", **make_class_table())
    Path("classes.yaml").write_text("{data: {train: classes.csv, target: y}, model: {layers: []}}")
    result = run_cli("cv", "classes.yaml", "training.epochs=1", "--folds", 2, "--jobs", 1, "--json").parse_json()
    assert result["mean"]["confusion"] is None
    assert sum(sum(metrics["confusion"]["true"]) for metrics in result["folds"]) == ROW_COUNT
    header, *rows = Path(result["run"], "predictions.csv").read_text().splitlines()
    assert len(rows) == ROW_COUNT
    assert header.startswith("row,fold,target,prediction")
    assert header.count("probability_") == probability_count


def test_output_layer_counts_in_the_default_budget():
    few, many = (choose_table_defaults(InputSpec((10,)), 30_000, False, True, count) for count in (10, 10_000))
    assert few["training"]["epochs"] == 64
    assert many["training"]["epochs"] == 8
