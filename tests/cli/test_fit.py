import json
import os
from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.io.archive import load_archive
from nntrain.runs.history import read_history
from nntrain.runs.run_directory import RunDirectory
from tests.commands import CONFIG, PENGUINS, ROOT, assert_error, read_run_outputs, run_cli, write_csv, write_linear_data

pytestmark = pytest.mark.usefixtures("working_directory")
LINEAR_DATA_OVERRIDES = ["data.train=line.csv", "data.target=y", "model.layers=[{type: dense, units: 8}]"]
NEGLIGIBLE_LEARNING_RATE = "optimizer={type: sgd, learning_rate: 1e-30}"


def write_noise_table(row_count):
    rng = np.random.default_rng(0)
    write_csv("noise.csv", **{name: rng.normal(size=row_count) for name in "abcdefy"})


def load_weights(run_directory):
    return load_archive(Path(run_directory, "model.h5"), "model")["members"][0]["weights"]


def test_example_config_reaches_high_test_accuracy_and_logs_column_types():
    result = run_cli("fit", ROOT / "configs/penguins.yaml", "--json")
    assert result.parse_json()["test"]["accuracy"] > 0.94
    assert ["island", "category"] in [line.split()[:2] for line in result.err.splitlines()]


def test_run_directory_contains_documented_files():
    metrics = run_cli("fit", "p.yaml", "--json").parse_json()
    directory = RunDirectory(Path("runs/p"))
    assert sorted(directory.path.iterdir()) == sorted(directory.files)
    assert metrics == json.loads(directory.metrics.read_text())
    assert metrics["run"] == "runs/p"
    assert metrics["epochs"] == 20
    assert sum(metrics[split]["rows"] for split in ("train", "validation", "test")) == 344
    history = read_history(directory.history)
    expected_columns = ["epoch", "train_loss", "validation_loss", "validation_accuracy", "learning_rate", "seconds"]
    assert list(history) == expected_columns
    assert history["epoch"] == list(range(1, 21))
    record = directory.read_record()
    assert record["status"] == "finished"
    assert record["threads"] >= 1
    assert len(record["hashes"]["train"]) == 64
    assert str(PENGUINS.parent).encode() not in directory.model.read_bytes()


@pytest.mark.parametrize("overrides", [[], ["model={}"], ["early_stopping=null", "optimizer.type=momentum"]])
def test_resolved_config_reproduces_run(overrides):
    run_cli("fit", "p.yaml", *overrides)
    run_cli("fit", "runs/p/config.yaml", "--out", "rerun")
    assert read_run_outputs("rerun") == read_run_outputs("runs/p")
    assert Path("rerun/config.yaml").read_text() == Path("runs/p/config.yaml").read_text()


def test_dry_run_prints_valid_config_and_writes_no_files():
    result = run_cli("fit", "p.yaml", "model.layers.0.units=5", "--dry-run")
    assert os.listdir() == ["p.yaml"]
    Path("printed.yaml").write_text(result.out)
    summary = run_cli("fit", "printed.yaml", "--dry-run", "--json").parse_json()
    assert summary["layers"][1] == {"name": "output", "title": "softmax output", "shape": [3], "parameters": 5 * 3 + 3}
    assert result.out.splitlines()[-1].split() == ["#", "total", str(summary["parameters"])]


def test_default_config_yaml_names_run_after_its_directory(working_directory):
    assert_error(run_cli("fit"), 2, "nntrain init")
    Path("config.yaml").write_text(CONFIG)
    assert run_cli("fit", "--json").parse_json()["run"] == f"runs/{working_directory.name}"
    assert run_cli("eval", "--json").parse_json()["rows"] == 69


def test_fit_accepts_overrides_without_config_file():
    write_linear_data()
    assert run_cli("fit", *LINEAR_DATA_OVERRIDES, "training.epochs=3", "--json").parse_json()["run"] == "runs/line"


def test_config_paths_are_relative_to_file_and_override_paths_to_working_directory():
    Path("study").mkdir()
    write_linear_data("study/line.csv", row_count=50)
    write_linear_data("line.csv", row_count=100)
    Path("study/c.yaml").write_text("data: {train: line.csv, target: y}\ntraining: {epochs: 1}")
    assert run_cli("fit", "study/c.yaml", "--json").parse_json()["train"]["rows"] == 50
    assert run_cli("fit", "study/c.yaml", "data.train=line.csv", "--json").parse_json()["train"]["rows"] == 100


def test_quiet_prints_only_metrics():
    result = run_cli("fit", "p.yaml", "--quiet")
    assert result.exit_code == 0
    assert result.err == ""
    assert "accuracy" in result.out


@pytest.mark.parametrize(
    ("invalid_arguments", "exit_code", "message"),
    [
        (["optimizer.learning_rte=1"], 2, "optimizer.learning_rte: unknown key"),
        (["data.train=absent.csv"], 3, "absent.csv: No such file or directory"),
        (["--init-from", "absent"], 3, "absent: no such run"),
        (["training.batch_size=1", "model.layers.0.batch_norm=true"], 2, "training.batch_size: batch norm"),
        (["data.test=runs/p/history.csv"], 2, "history.csv is inside runs/p"),
    ],
)
def test_previous_run_is_renamed_only_after_validation(invalid_arguments, exit_code, message):
    run_cli("fit", "p.yaml")
    original_outputs = read_run_outputs("runs/p")
    assert_error(run_cli("fit", "p.yaml", *invalid_arguments), exit_code, message)
    assert os.listdir("runs") == ["p"]
    assert "runs/p.1" in run_cli("fit", "p.yaml", "seed=1").err
    assert read_run_outputs("runs/p.1") == original_outputs
    assert read_run_outputs("runs/p") != original_outputs


@pytest.mark.parametrize(
    ("output_directory", "message"),
    [(".", "the path exists and is not a run"), ("p.yaml/run", "cannot write: Not a directory")],
)
def test_unusable_output_directory_raises_write_error(output_directory, message):
    assert_error(run_cli("fit", "p.yaml", "--out", output_directory), 5, message)
    assert os.listdir() == ["p.yaml"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("loop/run", "Too many levels of symbolic links"), ("x" * 300, "File name too long")],
    ids=["symlink loop", "long name"],
)
def test_path_rejected_by_operating_system_is_a_user_error(path, message):
    Path("loop").symlink_to("loop")
    assert_error(run_cli("fit", "p.yaml", "--out", path), 5, f"cannot write: {message}")
    assert_error(run_cli("fit", "p.yaml", f"data.train={path}"), 3, f"{path}: {message}")
    assert_error(run_cli("eval", f"{path}.yaml"), 3, f"{path}.yaml: there is no run in")


def test_divergence_reports_learning_rate_and_keeps_last_finite_checkpoint():
    write_linear_data(slope=1000)
    result = run_cli("fit", *LINEAR_DATA_OVERRIDES, "optimizer={type: sgd, learning_rate: 1e6}")
    assert_error(result, 4, "diverged in epoch")
    assert "optimizer.learning_rate" in result.err
    assert result.out == ""
    directory = RunDirectory(Path("runs/line"))
    weights = load_archive(directory.checkpoint, "checkpoint")["learners"][0]["network"]
    assert all(np.isfinite(array).all() for array in weights.values())
    assert directory.read_record()["status"] == "diverged"
    assert_error(run_cli("eval", "runs/line"), 3, "contains no model, because training diverged")


def test_best_epoch_is_restored_when_epoch_limit_is_reached():
    write_noise_table(80)
    overrides = [
        "data.train=noise.csv",
        "data.target=y",
        "training.epochs=8",
        "early_stopping.patience=10",
        "model.layers=[{type: dense, units: 64, batch_norm: true}]",
        "optimizer={type: adam, learning_rate: 0.03}",
        "model.small_sample_correction=false",
    ]
    metrics = run_cli("fit", *overrides, "--json").parse_json()
    losses = read_history(Path("runs/noise/history.csv"))["validation_loss"]
    assert metrics["epochs"] == 8
    assert metrics["best_epoch"] == 1 + np.argmin(losses)
    assert metrics["best_epoch"] < 8
    assert run_cli("eval", "runs/noise", "--json").parse_json()["loss"] == pytest.approx(min(losses), rel=1e-9)


def test_batch_norm_handles_single_row_remainder_and_rejects_batch_size_of_one():
    write_linear_data(row_count=9)
    overrides = [*LINEAR_DATA_OVERRIDES, "data.validation=0", "model.layers.0.batch_norm=true", "training.epochs=5"]
    assert np.isfinite(run_cli("fit", *overrides, "training.batch_size=4", "--json").parse_json()["train"]["loss"])
    assert_error(run_cli("fit", *overrides, "training.batch_size=1"), 2, "override: training.batch_size: batch norm")


def test_epoch_loss_is_mean_over_rows_with_unequal_batches():
    write_linear_data(row_count=5)
    overrides = ["data.validation=0", NEGLIGIBLE_LEARNING_RATE, "training={epochs: 1, batch_size: 4}"]
    metrics = run_cli("fit", *LINEAR_DATA_OVERRIDES, *overrides, "--json").parse_json()
    assert read_history(Path("runs/line/history.csv"))["train_loss"] == [pytest.approx(metrics["train"]["loss"], 1e-5)]


def test_fit_warns_when_model_is_worse_than_baseline():
    write_linear_data()
    assert "always predicting" not in run_cli("fit", *LINEAR_DATA_OVERRIDES, "training.epochs=30").err
    unstable_overrides = ["optimizer={type: adam, learning_rate: 100}", "early_stopping=null", "training.epochs=2"]
    result = run_cli("fit", *LINEAR_DATA_OVERRIDES, *unstable_overrides, "--quiet")
    assert result.exit_code == 0
    assert "warning: this model is worse than always predicting the mean" in result.err


def test_baseline_warning_does_not_recommend_more_epochs_when_overfitting():
    write_noise_table(50)
    overrides = ["model.layers.0.units=64", "early_stopping=null", "training.epochs=300"]
    result = run_cli("fit", "p.yaml", "data={train: noise.csv, target: y}", *overrides)
    assert "worse than always predicting" in result.err
    assert "more epochs, and" not in result.err


def test_init_from_copies_weights_and_reinitializes_output_layer_for_new_classes():
    input_selection = "data.inputs=[year, sex]"
    warm_start = ["fit", "p.yaml", input_selection, NEGLIGIBLE_LEARNING_RATE, "training.epochs=1", "--init-from=runs/p"]
    run_cli("fit", "p.yaml", input_selection)
    run_cli(*warm_start)
    source_weights = load_weights("runs/p")
    np.testing.assert_equal(source_weights, load_weights("runs/p.1"))
    assert "with new weights in output" in run_cli(*warm_start, "data.target=island", "--out", "islands").err
    new_weights = load_weights("islands")
    assert np.array_equal(new_weights["layers.0.weight"], source_weights["layers.0.weight"])
    assert not np.array_equal(new_weights["output.weight"], source_weights["output.weight"])
    assert_error(run_cli(*warm_start, "model.layers.0.units=5"), 2, "none of its weights match this network")


def test_init_from_matches_input_columns_by_name():
    run_cli("fit", "p.yaml", "data.inputs=[year, island]")
    write_csv("reordered.csv", depth=[1.5, 2.5], island=["Dream", "Torgersen"], species=["a", "b"])
    overrides = [NEGLIGIBLE_LEARNING_RATE, "data={train: reordered.csv, target: species, validation: 0}"]
    assert "1 of the 4 input features" in run_cli("fit", "p.yaml", *overrides, "--init-from", "runs/p").err
    source_weight = load_weights("runs/p.1")["layers.0.weight"]
    new_weight = nntrain.load("runs/p").primary_member.network.state_dict()["layers.0.weight"]
    np.testing.assert_allclose(new_weight, np.c_[np.zeros(8), source_weight[:, 1:]], atol=1e-20)


def test_fit_warns_when_test_file_duplicates_training_file():
    Path("copy.csv").write_bytes(PENGUINS.read_bytes())
    assert (
        "data.test has the same rows as data.train" in run_cli("fit", "p.yaml", "data.test=copy.csv", "--dry-run").err
    )


def test_column_names_and_labels_are_not_interpreted_as_markup_or_escape_sequences():
    names = ["km/h", "mass [kg]", "[/s]", "\x1b[31mred", "no", "1e-3"]
    rng = np.random.default_rng(0)
    labels = ["[bold]a", "\x1b]0;title\x07"]
    write_csv("markup.csv", **{name: rng.normal(size=40) for name in names}, label=labels * 20)
    fit_result = run_cli("fit", "data.train=markup.csv", "data.target=label", "training.epochs=2")
    for name in names:
        assert name.replace("\x1b", "\\x1b") in fit_result.err
    eval_result = run_cli("eval", "runs/markup")
    assert "[bold]a" in eval_result.out
    assert "\x1b" not in fit_result.err + eval_result.out + run_cli("init", "markup.csv", "--target", "label").out
    assert run_cli("fit", "runs/markup/config.yaml").exit_code == 0


def test_high_cardinality_column_round_trips_through_model_file():
    towns = [f"town/{index}" for index in range(5000)] * 2
    write_csv("towns.csv", town=towns, y=np.random.default_rng(0).normal(size=len(towns)))
    overrides = ["data.columns.town=category", "data.validation=0", "model.layers=[]", "training.epochs=1"]
    run_cli("fit", "data.train=towns.csv", "data.target=y", *overrides)
    result = run_cli("predict", "runs/towns", "towns.csv")
    assert len({row["prediction"] for row in result.parse_csv()}) > 4900
    assert result.err == ""


def test_piped_progress_is_rate_limited_and_has_no_escape_sequences():
    result = run_cli("fit", "p.yaml", "training.epochs=500", "early_stopping=null")
    assert 1 <= result.err.count("\nepoch ") < 50
    assert {"\x1b", "\r"}.isdisjoint(result.err + result.out)
