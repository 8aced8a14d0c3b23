"""The members of an ensemble: their splits, restarts and refits, and the mixture of their predictions."""

import gc
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.config.config import Config
from nntrain.config.loading import load_document
from nntrain.model.assembly import assemble_interim_model
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.fit import fit_model
from nntrain.runs.history import read_history
from nntrain.runs.load import reload_splits
from nntrain.runs.plan import plan_fit
from tests.commands import PENGUINS, read_run_outputs, run_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")


def plan_penguin_fit(*overrides):
    return plan_fit(load_document("p.yaml", ["data.test=0", *overrides]).validate(Config))


def build_ensemble_trainer(*overrides):
    plan = plan_penguin_fit(*overrides)
    return EnsembleTrainer(plan.config, plan.splits)


def test_prediction_is_mean_of_distinct_member_predictions():
    model = nntrain.fit("p.yaml", {"model.ensemble": 3})
    by_member = [replace(model, members=[member]).predict(PENGUINS)["probability_Adelie"] for member in model.members]
    assert np.std(by_member, axis=0).max() > 0.01
    probabilities = nntrain.load("runs/p").predict(PENGUINS)["probability_Adelie"]
    np.testing.assert_allclose(probabilities, np.mean(by_member, axis=0))


def test_restart_with_lowest_validation_loss_is_kept():
    model = nntrain.fit("p.yaml", {"model.restarts": 4})
    history = read_history(model.run / "history.csv")
    best_index = np.argmin(history["validation_loss"])
    assert len(model.members) == 1
    assert set(history["member"]) == {1, 2, 3, 4}
    assert model.metrics["members"][0]["member"] == history["member"][best_index]
    assert model.metrics["validation"]["loss"] == pytest.approx(history["validation_loss"][best_index])


@pytest.mark.parametrize("validation", [0.2, "subset.csv"])
def test_refit_trains_on_validation_rows_and_keeps_earlier_validation_metrics(validation):
    Path("subset.csv").write_text("".join(PENGUINS.read_text().splitlines(keepends=True)[::7]))
    overrides = {"data.validation": validation, "data.test": 0}
    original = nntrain.fit("p.yaml", overrides, out="original")
    refit = nntrain.fit("p.yaml", overrides | {"model.refit": True}, out="refit")
    metrics = original.metrics
    assert refit.metrics["validation"] == metrics["validation"]
    assert refit.metrics["train"]["rows"] == metrics["train"]["rows"] + metrics["validation"]["rows"]
    assert read_history(Path("refit/history.csv"))["member"].count(2) == metrics["best_epoch"]
    assert refit.evaluate(PENGUINS)["loss"] < original.evaluate(PENGUINS)["loss"]
    assert reload_splits(refit).validation is None
    assert run_cli("eval", "refit", "--json").parse_json() == metrics["validation"]


@pytest.mark.parametrize(
    ("overrides", "is_bagged", "train_row_count", "validation_row_count"),
    [
        ([], True, 260, None),
        (["model.bagging=false"], False, 275, 69),
        (["data.validation=0.5"], False, 172, 172),
        (["data.validation=0.5", "model.bagging=true"], True, 131, 172),
        (["data.validation=0"], False, 344, None),
    ],
)
def test_bagging_and_validation_settings_determine_split_sizes(
    overrides, is_bagged, train_row_count, validation_row_count
):
    ensemble = build_ensemble_trainer("model.ensemble=5", *overrides)
    assert ensemble.config.model.bagging == is_bagged
    mean_row_count = np.mean([len(trainer.train) for trainer in ensemble.member_trainers])
    assert mean_row_count == pytest.approx(train_row_count, abs=2)
    validation = ensemble.splits.validation
    assert (None if validation is None else len(validation)) == validation_row_count


def test_time_split_shares_validation_rows_and_enables_refit():
    ensemble = build_ensemble_trainer("model.ensemble=3", "data.time=year")
    assert ensemble.config.model.refit
    assert not ensemble.config.model.bagging
    assert all(trainer.validation is ensemble.splits.validation for trainer in ensemble.member_trainers)


@pytest.mark.parametrize(
    "overrides", [["model.ensemble=3", "model.calibrate=true"], ["model.ensemble=2", "model.refit=true"]]
)
def test_resolved_config_reproduces_run_with_another_thread_count(overrides):
    nntrain.fit("p.yaml", [*overrides, "model.layers.0.units=800", "training.threads=3"])
    nntrain.fit("runs/p/config.yaml", ["training.threads=1"], out="repeated")
    expected_model, expected_history, _ = read_run_outputs("runs/p")
    model, history, _ = read_run_outputs("repeated")
    assert model == expected_model
    assert history == expected_history


@pytest.mark.parametrize("validation", [None, 0])
def test_ensemble_trains_on_four_rows(validation):
    write_csv("four.csv", x=[0.5, 1.5, 2.5, 3.5], y=[0.1, 1.2, 1.9, 3.3])
    overrides = {"data.train": "four.csv", "data.target": "y", "data.test": 0, "data.validation": validation}
    model = nntrain.fit("p.yaml", overrides | {"model.ensemble": 5})
    assert len(model.members) == 5
    assert np.isfinite(model.predict("four.csv")["std"]).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.calibrate=true", "data.validation=0"], "model.calibrate: `calibrate` requires held-out rows"),
        (["model.refit=true", "data.validation=0"], "model.refit: `refit` requires held-out rows"),
        (
            ["model.threshold=0.3"],
            "model.threshold: a decision threshold requires 2 classes, but 'species' has 3 classes",
        ),
        (["model.folds=4"], "model.folds: 4 folds require bagging"),
        (["model.bagging=true", "data.time=year"], "model.bagging: bagging conflicts with a split by time"),
        (
            ["model.ensemble=5", "model.folds=5", "data.group=island", "data.test=0"],
            "model.folds: 5 folds require at least 5 groups, but there are 3",
        ),
    ],
)
def test_invalid_ensemble_settings_are_rejected_before_run_directory_is_created(overrides, message):
    result = run_cli("fit", "p.yaml", *overrides)
    assert result.exit_code == 2
    assert message in result.err
    assert not Path("runs").exists()


def test_interim_model_has_no_reference_cycle():
    ensemble = build_ensemble_trainer("model.ensemble=3", "model.calibrate=true", "training.epochs=1")
    list(ensemble.iter_steps(ensemble.member_trainers))
    gc.disable()
    try:
        references = [weakref.ref(member.network) for member in assemble_interim_model(ensemble).members]
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_error_in_on_epoch_end_reaches_on_exception_while_history_rows_are_pending(monkeypatch):
    errors = []

    class FailingCallback(Callback):
        def on_epoch_end(self, row):
            raise OSError("cannot log the epoch")

        def on_exception(self, trainer, error):
            errors.append(error)

    monkeypatch.setattr("nntrain.model.ensemble_trainer.MIN_THREADED_EPOCH_MACS", 0)
    monkeypatch.setattr("nntrain.model.scheduler.POLL_SECONDS", 60)  # so that many epochs end before the first event
    monkeypatch.setattr("nntrain.model.scheduler.TIME_SLICE_SECONDS", 60)
    plan = plan_penguin_fit("model.ensemble=2", "training.threads=2")
    with pytest.raises(OSError, match="cannot log the epoch") as error_info:
        fit_model(plan.config, plan.splits, [FailingCallback()])
    assert errors == [error_info.value]


def test_refit_learns_a_category_that_appears_only_in_the_latest_rows(working_directory):
    rng = np.random.default_rng(0)
    day = np.arange(200)
    x = rng.normal(size=200)
    product = np.where((day >= 170) & (day % 2 == 0), "new", "old")
    columns = {"day": day + 0.5, "x": x, "product": product, "y": x + 20 * (product == "new") + rng.normal(0, 0.3, 200)}
    config = {
        "data": {"train": columns, "target": "y", "time": "day"},
        "model": {"layers": [{"type": "dense", "units": 16}]},
        "training": {"epochs": 200},
    }
    predicted = nntrain.fit(config).predict({"day": [190], "x": [0], "product": ["new"]})["prediction"]
    assert predicted[0] == pytest.approx(20, abs=2)
