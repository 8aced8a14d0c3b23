"""Out-of-fold metrics must be reproducible, and unbiased estimates of the metrics on new rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.runs.load import predict_out_of_fold, reload_splits
from tests.commands import run_cli
from tests.random_tables import fit_table, make_noise_table, make_table

pytestmark = pytest.mark.usefixtures("working_directory")


def test_out_of_fold_metrics_cover_all_rows_and_match_eval():
    metrics = run_cli("fit", "p.yaml", "model.ensemble=5", "model.calibrate=true", "data.test=0", "--json").parse_json()
    assert metrics["train"]["rows"] == metrics["validation"]["rows"] == 344
    assert metrics["best_epoch"] == np.median([member["best_epoch"] for member in metrics["members"]])
    assert run_cli("eval", "runs/p", "--json").parse_json() == metrics["validation"]
    model_path = Path("runs/p/model.h5").rename("standalone.h5")
    assert run_cli("eval", model_path, "--json").parse_json() == metrics["validation"]


@pytest.mark.parametrize("outlier_index", range(3))
def test_target_outlier_gives_no_positive_r2(outlier_index):
    table = make_noise_table(200)
    table["y"][outlier_index] = 99999
    assert fit_table(table, epochs=5, ensemble=6, calibrate=True).validation_metrics["r2"] < 0.001


@pytest.mark.parametrize(
    ("overrides", "calibration_metric"),
    [
        ({"model.calibrate": True}, "calibration_error"),
        ({"data.target": "bill_depth_mm"}, "coverage_90"),
        ({"early_stopping": None}, "calibration_error"),
    ],
)
def test_recomputed_out_of_fold_predictions_match_stored_metrics(overrides, calibration_metric):
    model = nntrain.fit("p.yaml", {"model.ensemble": 4, "optimizer.learning_rate": 0.2} | overrides)
    splits = reload_splits(model)
    distribution, indices, is_optimistic, _ = predict_out_of_fold(model, splits)
    encoded = splits.train.targets[splits.train.row_indices[indices]]
    metrics = model.head.compute_metrics(HeldOutPredictions(distribution, encoded, np.ones(len(encoded))))
    for name in ("loss", calibration_metric):
        assert metrics[name] == pytest.approx(model.validation_metrics[name])
    assert not is_optimistic
    assert predict_out_of_fold(model, splits, indices[::3]).indices.tolist() == indices[::3].tolist()

    Path("runs/p/checkpoint.h5").unlink()
    assert predict_out_of_fold(model, splits).is_optimistic


@pytest.mark.parametrize("settings", [{"ensemble": 5}, {"ensemble": 5, "refit": True}, {"ensemble": 10, "folds": 5}])
def test_out_of_fold_auc_is_chance_when_members_overfit_random_labels(settings):
    table = make_table(400, lambda x, noise: np.where(noise > 0, "yes", "no"), input_count=10)
    metrics = fit_table(table, epochs=30, early_stopping=False, **settings).metrics
    assert metrics["train"]["accuracy"] > 0.9
    assert metrics["validation"]["roc_auc"] == pytest.approx(0.5, abs=0.08)


def test_early_stopping_on_small_folds_does_not_bias_r2_on_random_targets():
    models = (fit_table(make_noise_table(80, seed), epochs=10, ensemble=8) for seed in range(4))
    assert np.mean([model.validation_metrics["r2"] for model in models]) < 0


@pytest.mark.parametrize("calibrate", [False, True])
def test_errors_are_those_of_members_and_intervals_are_calibrated_for_ensemble(calibrate):
    def compute_target(x, noise):
        return np.sin(2 * x[0]) + x[1] * x[2] + 0.3 * noise

    model = fit_table(make_table(800, compute_target), ensemble=6, calibrate=calibrate)
    test_table = make_table(4000, compute_target, seed=1)
    metrics = model.evaluate(test_table)
    member_rmses = [replace(model, members=[member]).evaluate(test_table)["rmse"] for member in model.members]
    assert metrics["rmse"] < 0.92 * np.mean(member_rmses)
    assert model.validation_metrics["rmse"] == pytest.approx(np.mean(member_rmses), rel=0.06)
    assert 0.87 < metrics["coverage_90"] < 0.93
