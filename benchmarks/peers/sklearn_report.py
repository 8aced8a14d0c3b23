"""Write an HTML report with scikit-learn and matplotlib: python -m peers.sklearn_report PIPELINE DATA OUTPUT

The report has the metrics, learning curves, confusion matrix, ROC curves, calibration curve and permutation feature
importance, which is a subset of `nntrain report`.
"""

import io
import sys
from pathlib import Path

from matplotlib.figure import Figure
from peers.pandas_io import read_frame
from peers.sklearn_commands import compute_metrics, load_pipeline
from sklearn.calibration import CalibrationDisplay
from sklearn.inspection import permutation_importance
from sklearn.metrics import ConfusionMatrixDisplay, RocCurveDisplay

IMPORTANCE_ROW_COUNT = 2000


def main() -> None:
    pipeline_path, data_path, output_path = map(Path, sys.argv[1:])
    pipeline = load_pipeline(pipeline_path)
    frame = read_frame(data_path).sample(frac=0.2, random_state=0)
    figures = [Figure(layout="constrained") for _ in range(6)]
    loss_axes, accuracy_axes, confusion_axes, roc_axes, calibration_axes, importance_axes = (
        figure.subplots() for figure in figures
    )
    loss_axes.plot(pipeline[-1].loss_curve_)
    accuracy_axes.plot(pipeline[-1].validation_scores_)
    probabilities = pipeline.predict_proba(frame)
    predictions = pipeline.classes_[probabilities.argmax(1)]
    ConfusionMatrixDisplay.from_predictions(frame["y"], predictions, ax=confusion_axes)
    for label, probability in zip(pipeline.classes_, probabilities.T, strict=True):
        RocCurveDisplay.from_predictions(frame["y"] == label, probability, name=label, ax=roc_axes)
    CalibrationDisplay.from_predictions(frame["y"] == predictions, probabilities.max(1), n_bins=10, ax=calibration_axes)
    sample = frame[:IMPORTANCE_ROW_COUNT]
    importance = permutation_importance(pipeline, sample, sample["y"], n_repeats=1)
    importance_axes.barh(frame.columns, importance.importances_mean)
    svg = io.StringIO()
    for figure in figures:
        figure.savefig(svg, format="svg")
    output_path.write_text(f"<pre>{compute_metrics(pipeline, frame)}</pre>{svg.getvalue()}")


if __name__ == "__main__":
    main()
