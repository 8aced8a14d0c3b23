"""The default hyperparameters for a table with text columns."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import nntrain
from tests.commands import run_cli, write_csv
from tests.texts import make_messages


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolve_defaults(*overrides):
    return yaml.safe_load(run_cli("fit", "data.train=data.csv", "data.target=y", *overrides, "--dry-run").out)


@pytest.mark.parametrize(("noise_std", "expected_dropout"), [(0.1, 0.15), (3.0, 0.33)])
def test_noisy_numeric_target_has_more_dropout(noise_std, expected_dropout):
    rng = np.random.default_rng(0)
    topics = rng.integers(0, 4, 400)
    write_csv(Path("data.csv"), message=make_messages(topics), y=rng.normal(topics, noise_std))
    assert resolve_defaults()["model"]["layers"][-1]["dropout"] == expected_dropout


def test_text_that_explains_the_residuals_of_stronger_inputs_is_learned():
    rng = np.random.default_rng(0)
    topics = rng.integers(0, 2, 400)
    x = rng.normal(size=400)
    write_csv(Path("data.csv"), x=x, message=make_messages(topics), y=3 * x + 2 * topics)
    settings = {"data.train": "data.csv", "data.target": "y", "model.ensemble": 2, "training.epochs": 10}
    model = nntrain.fit(None, settings | {"training.threads": 1}, out="run")
    assert model.spec.text_layer == "output"
    assert model.metrics["validation"]["rmse"] < 0.5  # 1 without the text


def test_least_squares_default_learns_an_interaction_and_its_config_suits_fewer_categories():
    rng = np.random.default_rng(0)
    topics = rng.integers(0, 2, 600)
    shops = rng.integers(0, 52, 600)
    columns = {"shop": np.char.add("shop", shops.astype(str)), "message": np.array(make_messages(topics))}
    columns["y"] = topics * (1 + 2.0 * (shops % 2)) + rng.normal(0, 0.1, 600)
    write_csv(Path("data.csv"), **columns)
    write_csv(Path("fold.csv"), **{name: values[shops < 45] for name, values in columns.items()})
    settings = {"data.train": "data.csv", "data.target": "y", "model.ensemble": 2, "training.threads": 1}
    model = nntrain.fit(None, settings, out="run")
    assert model.metrics["validation"]["rmse"] < 0.45  # an additive model has at least 0.5
    overrides = {"data.train": "fold.csv", "training.epochs": 1}
    nntrain.fit("run/config.yaml", overrides, out="fold")


def test_table_portfolio_trains_the_linear_term_in_every_candidate():
    topics = np.arange(600) % 2
    x = np.random.default_rng(0).normal(size=600)
    write_csv(Path("data.csv"), x=x, message=make_messages(topics), y=3 * x + 2 * topics)
    settings = resolve_defaults()
    expected_rate_factor = settings["optimizer"]["rate_factors"]["*.text_weight"]
    for candidate in settings["model"]["portfolio"]["candidates"].values():
        assert candidate["rate_factors"]["*.text_weight"] == expected_rate_factor
        assert candidate["regularizer"]["groups"]["text"]["weight_decay"] == 0


def make_interaction_table(noise_std, seed=0):
    """Return 600 rows in which the sign of the effect of a topic depends on the shop, and their noiseless targets."""
    rng = np.random.default_rng(seed)
    topics = rng.integers(0, 2, 600)
    shops = rng.integers(0, 8, 600)
    signal = (2.0 * topics - 1) * (2 * (shops % 2) - 1)
    table = pd.DataFrame({"shop": np.char.add("shop", shops.astype(str)), "message": make_messages(topics, seed=seed)})
    return table.assign(y=rng.normal(signal, noise_std)), signal


def test_noisy_target_has_a_gated_portfolio_that_learns_an_interaction():
    make_interaction_table(noise_std=1.5)[0].to_csv("data.csv", index=False)
    config = resolve_defaults("data.columns={message: text}", "training.threads=1")
    model = nntrain.fit(config, {"model.ensemble": 2, "model.portfolio.screening_members": 2}, out="run")
    assert list(model.spec.portfolio.candidates) == ["relu", "nearly_linear"]
    nearly_linear_members = model.metrics["members"][1::2]
    assert all(member["best_epoch"] == member["epochs"] for member in nearly_linear_members)
    new_rows, signal = make_interaction_table(noise_std=0, seed=1)
    assert np.std(model.predict(new_rows)["prediction"] - signal) < 0.8  # 1 for an additive model


def test_text_in_the_output_layer_has_no_gated_portfolio():
    make_interaction_table(noise_std=1.5)[0].to_csv("data.csv", index=False)
    model = resolve_defaults("data.columns={message: text}", "model.text_layer=output")["model"]
    assert model["text_layer"] == "output"
    assert not model.get("portfolio")


def test_gates_follow_their_categories_in_a_warm_start_and_in_explanations():
    table, _ = make_interaction_table(noise_std=0.1)
    layers = [{"type": "dense", "units": 16, "activation": "identity", "text_gate_std": 1.5}]
    data = {"train": table, "target": "y", "columns": {"message": "text"}, "split": "random"}
    config = {"data": data, "model": {"layers": layers}, "training": {"epochs": 10, "threads": 1}}
    source = nntrain.fit(config, out="run")
    rows = table[table["shop"] != "shop0"]
    columns = pd.DataFrame(source.predict(rows[:40], explain=True))
    assert columns["prediction"].std() > 0.5
    # A product of two centered inputs has equal Shapley values.
    for name in ("shop", "message"):
        assert np.polyfit(columns["prediction"], columns[f"contribution_{name}"], 1)[0] == pytest.approx(0.5, abs=0.15)

    config |= {"data": data | {"train": rows}, "optimizer": {"learning_rate": 1e-9}}
    model = nntrain.fit(config, out="warm", init_from="run")
    np.testing.assert_allclose(model.predict(rows[:40])["prediction"], columns["prediction"], atol=1e-4)


def test_large_epsilon_is_limited_to_a_squared_error():
    topics = np.arange(100) % 4
    write_csv(Path("data.csv"), message=make_messages(topics), y=100.5 * topics)
    assert resolve_defaults()["optimizer"]["epsilon"] > 0.01
    assert resolve_defaults("model.output=mixture")["optimizer"]["epsilon"] < 1e-6


def test_only_a_strong_text_without_other_inputs_has_no_early_stopping():
    topics = np.arange(1300) % 4
    x = np.random.default_rng(0).normal(size=1300)
    write_csv(Path("data.csv"), message=make_messages(topics), x=x, y=np.array(list("abcd"))[topics])
    assert resolve_defaults()["early_stopping"]
    assert resolve_defaults("data.ignore=[x]")["early_stopping"] is None
    assert resolve_defaults("data.ignore=[x]", "early_stopping.patience=3")["early_stopping"]
    noisy_labels = np.where(x > -0.7, np.random.default_rng(1).integers(0, 4, 1300), topics)
    write_csv(Path("data.csv"), message=make_messages(topics), y=np.array(list("abcd"))[noisy_labels])
    assert resolve_defaults()["early_stopping"]


def test_overfitted_text_gets_a_recommendation_of_ngram_dropout():
    topics = np.arange(400) % 2
    labels = np.where(np.random.default_rng(0).random(400) < 0.15, 1 - topics, topics)
    write_csv(Path("data.csv"), message=make_messages(topics), y=np.array(["a", "b"])[labels])
    overrides = ["model.layers=[{type: dense, units: 8}]", "early_stopping=null", "training.epochs=20"]
    result = run_cli("fit", "data.train=data.csv", "data.target=y", *overrides, "--out", "run")
    recommendations = json.loads(Path("run/metrics.json").read_text())["diagnosis"]
    assert "model.ngram_dropout=0.5" in json.dumps(recommendations), result.err


def test_members_without_early_stopping_hold_out_smaller_folds():
    topics = np.arange(4000) % 4
    write_csv(Path("data.csv"), message=make_messages(topics), y=np.array(list("abcd"))[topics])
    model = resolve_defaults()["model"]
    assert model["folds"] > 10
    assert model["ensemble"] * len(topics) / model["folds"] >= 1500
