import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.portfolio import TIERS
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.document import ConfigDocument
from nntrain.errors import ConfigError
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import count_networks
from nntrain.model.greedy_selection import CandidateScores, select_weights
from nntrain.model.member import Member
from nntrain.model.out_of_fold import MemberFold
from nntrain.model.portfolio import PortfolioSelection, SelectionRows
from nntrain.model.validation_logits import MAX_PARTITIONS
from nntrain.runs.fit import FitRequest, fit_run
from nntrain.runs.plan import plan_fit
from tests.commands import read_run_outputs, run_cli
from tests.networks import BINARY_TARGETS, build_network, make_random_dataset

DENSE = {"type": "dense", "units": 16}
CANDIDATES = {
    "linear": {"layers": []},
    "network": {},
    "deep": {"layers": [DENSE, DENSE | {"activation": "swish"}], "epoch_factor": 1.5},
    "untrained": {"learning_rate": 1e-9},
}


def make_table(task, row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    signal = table["a"] * table["b"] + 0.2 * rng.normal(size=row_count)
    return table.assign(y=signal if task == "regression" else np.where(signal > 0, "yes", "no"))


def make_config(path, **model):
    portfolio = {"candidates": CANDIDATES, "screening_members": 2, "max_selected": 2}
    return {
        "data": {"train": str(path), "target": "y"},
        "model": {"layers": [DENSE], "ensemble": 5, "calibrate": True, "portfolio": portfolio} | model,
        "optimizer": {"learning_rate": 0.03},
        "training": {"epochs": 10, "threads": 1},
    }


def make_scores(values, are_residuals):
    row_count = values.shape[1]
    return CandidateScores(values, np.ones(row_count), np.arange(row_count), are_residuals)


@pytest.mark.parametrize("seed", range(5))
def test_greedy_weights_approach_the_inverse_variances_of_independent_residuals(seed):
    stds = np.array([1, 1, 2**0.5, 30])
    residuals = np.random.default_rng(seed).normal(size=(4, 20_000)) * stds[:, None]
    weights = select_weights(make_scores(residuals, True), 4)
    np.testing.assert_allclose(weights, [0.4, 0.4, 0.2, 0], atol=0.051)
    assert np.count_nonzero(select_weights(make_scores(residuals, True), 2)) == 2


def test_greedy_weights_recover_the_mixture_that_generated_the_rows():
    rng = np.random.default_rng(0)
    means = np.array([-3.0, 3.0, 9.0])
    samples = rng.normal(rng.choice(means, 5000, p=[0.7, 0.3, 0]))
    likelihoods = np.exp(-np.square(samples - means[:, None]) / 2)
    np.testing.assert_allclose(select_weights(make_scores(likelihoods, False), 3), [0.7, 0.3, 0])


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_weak_candidates_stop_after_the_screening_and_get_no_weight(tmp_path, task):
    make_table(task).to_csv(tmp_path / "train.csv", index=False)
    model = nntrain.fit(make_config(tmp_path / "train.csv"), out=tmp_path / "run")
    summaries = {entry["name"]: entry for entry in json.loads((tmp_path / "run/metrics.json").read_text())["portfolio"]}
    assert summaries["untrained"]["members"] == 2
    assert summaries["untrained"]["weight"] == 0
    assert summaries["untrained"]["validation"] is None
    assert summaries["deep"]["screening"] < summaries["linear"]["screening"]
    weights = {name: entry["weight"] for name, entry in summaries.items() if entry["weight"]}
    assert sum(weights.values()) == pytest.approx(1)
    loaded = nntrain.load(tmp_path / "run")
    assert [(member.candidate, member.weight) for member in loaded.members] == list(weights.items()) * 5
    out_of_fold = pd.read_csv(tmp_path / "run/out_of_fold.csv")
    assert model.validation_metrics["rows"] == len(out_of_fold) == 400
    if task == "regression":
        rmse = np.sqrt(np.mean(np.square(out_of_fold["prediction"] - out_of_fold["target"])))
        assert rmse == pytest.approx(model.validation_metrics["rmse"], rel=1e-5)
    repeated = nntrain.fit(tmp_path / "run/config.yaml", out=tmp_path / "repeated")
    new_rows = make_table(task, seed=1)
    assert repeated.evaluate(new_rows) == loaded.evaluate(new_rows)


class InterruptCallback(Callback):
    def __init__(self, step_count):
        self.remaining_steps = step_count

    def on_step(self, trainer):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            raise KeyboardInterrupt


@pytest.mark.parametrize("model", [{}, {"bagging": False, "refit": True, "ensemble": 3}], ids=["bagged", "refitted"])
def test_portfolio_interrupted_in_each_stage_predicts_and_resumes_bit_for_bit(tmp_path, model):
    table = make_table("regression")
    table.to_csv(tmp_path / "train.csv", index=False)
    config = make_config(tmp_path / "train.csv", **model)
    nntrain.fit(config, out=tmp_path / "uninterrupted")
    interrupt_count = 0
    while not (tmp_path / "run/metrics.json").exists():
        try:
            fit_run(FitRequest(ConfigDocument(config, {}), tmp_path / "run", resume=True), [InterruptCallback(40)])
        except KeyboardInterrupt:
            interrupt_count += 1
            assert np.isfinite(nntrain.load(tmp_path / "run").predict(table)["std"]).all()
    assert interrupt_count >= 3
    assert read_run_outputs(tmp_path / "run") == read_run_outputs(tmp_path / "uninterrupted")


def test_cross_fitted_weights_of_a_row_are_independent_of_its_target():
    rng = np.random.default_rng(0)
    dataset = make_random_dataset(targets=BINARY_TARGETS, row_count=100)
    member = Member(None, build_network([], targets=BINARY_TARGETS))
    folds = [{name: MemberFold(member, np.arange(100), rng.normal(size=(100, 1))) for name in "abcdefgh"}]
    is_flipped = np.arange(100) % MAX_PARTITIONS == 0
    flipped = replace(dataset, targets=np.where(is_flipped[:, None], 1 - dataset.targets, dataset.targets))
    probabilities = []
    for rows in (dataset, flipped):
        [fold] = PortfolioSelection(folds, SelectionRows(rows), 3).cross_fit_folds()
        probabilities.append(next(fold.iter_predictions(rows)).distribution.compute_probabilities())
    np.testing.assert_allclose(probabilities[0][is_flipped], probabilities[1][is_flipped])
    assert not np.allclose(*probabilities)


def test_candidate_that_diverges_after_its_first_epoch_does_not_stop_the_fit(tmp_path):
    make_table("regression").to_csv(tmp_path / "train.csv", index=False)
    candidates = {"stable": {}, "unstable": {"layers": [], "learning_rate": 3.0}}
    config = make_config(tmp_path / "train.csv", portfolio={"candidates": candidates})
    config |= {"optimizer": {"type": "sgd", "learning_rate": 0.05}, "early_stopping": {"patience": 10}}
    model = nntrain.fit(config, out=tmp_path / "run")
    history = pd.read_csv(tmp_path / "run/history.csv")
    assert 0 < (history["member"] == 2).sum() < 10
    assert {member.candidate for member in model.members} == {"stable"}


def test_every_command_supports_a_portfolio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_table("classification").to_csv("train.csv", index=False)
    Path("p.yaml").write_text(json.dumps(make_config("train.csv")))
    assert "untrained" in run_cli("fit", "p.yaml").err
    assert run_cli("report", "p.yaml").exit_code == 0
    assert "of 4 candidates" in Path("runs/p/report.html").read_text()
    checks = run_cli("gradcheck", "p.yaml", "--json").parse_json()
    assert checks["passed"]
    assert {array["name"].partition("/")[0] for array in checks["arrays"]} == set(CANDIDATES)
    for arguments in (
        ["inspect", "p.yaml"],
        ["export", "p.yaml"],
        ["predict", "p.yaml", "train.csv", "--explain"],
        ["cv", "p.yaml", "--folds", "2", "--jobs", "1"],
        ["fit", "p.yaml", "--init-from", "runs/p", "--out", "warm"],
    ):
        assert run_cli(*arguments).exit_code == 0


def test_candidate_layers_need_not_have_the_arrays_of_the_default_rate_factors(tmp_path):
    portfolio = {"candidates": {"default": {}, "linear": {"layers": []}}}
    data = {"train": make_table("regression"), "target": "y"}
    config = {"data": data, "model": {"portfolio": portfolio, "ensemble": 2}, "training": {"epochs": 2, "threads": 1}}
    model = nntrain.fit(config, out=tmp_path / "run")
    assert "'*.factor'" in (Path(model.run) / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("candidate", "key"),
    [
        ({"layers": [{"type": "embedding", "target_encoding": {"columns": ["c"]}}]}, "layers.0.target_encoding"),
        ({"layers": [DENSE], "rate_factors": {"unknown": 2}}, "rate_factors.unknown"),
        ({"rate_factors": {"output.weight": -1}}, "rate_factors.output.weight"),
        ({"muon_iterations": 2}, "muon_iterations"),
    ],
)
def test_error_in_a_candidate_names_its_key(tmp_path, candidate, key):
    make_table("regression").to_csv(tmp_path / "table.csv", index=False)
    config = make_config(tmp_path / "table.csv", portfolio={"candidates": {"first": {}, "second": candidate}})
    with pytest.raises(ConfigError, match=f"model.portfolio.candidates.second.{key}"):
        nntrain.fit(config, out=tmp_path / "run")


@pytest.mark.parametrize("portfolio", [False, {"candidates": {"linear": {"layers": []}, "network": {}}}])
def test_default_config_warm_starts_from_layers_without_the_arrays_of_its_rate_factors(tmp_path, portfolio):
    make_table("regression").to_csv(tmp_path / "table.csv", index=False)
    config = make_config(tmp_path / "table.csv", portfolio=portfolio)
    source = nntrain.fit(config, out=tmp_path / "source")
    defaults = {"data": config["data"], "training": {"epochs": 1, "threads": 1}}
    model = nntrain.fit(defaults, out=tmp_path / "warm", init_from=source.run)
    assert model.metrics["train"]["r2"] > 0.5


def test_score_of_the_only_candidate_is_the_validation_metric(tmp_path):
    make_table("classification").to_csv(tmp_path / "table.csv", index=False)
    config = make_config(tmp_path / "table.csv", calibrate=False, portfolio={"candidates": {"network": {}}})
    metrics = nntrain.fit(config, out=tmp_path / "run").metrics
    assert metrics["portfolio"][0]["validation"] == pytest.approx(metrics["validation"]["log_loss"])


def make_coded_table(as_text, has_signal, seed=0, row_count=700):
    rng = np.random.default_rng(seed)
    codes = rng.choice(rng.permutation(5000)[:200], row_count, p=rng.dirichlet(np.full(200, 0.4)))
    effects = 3 * np.random.default_rng(0).normal(size=5000)
    is_positive = has_signal * effects[codes] + rng.normal(size=row_count) > 0
    shops = np.char.add("s", codes.astype(str)) if as_text else codes
    return pd.DataFrame({"shop": shops, "size": rng.normal(size=row_count), "y": np.where(is_positive, "yes", "no")})


def resolve_default(tmp_path, table, budget=1, **blocks):
    table.to_csv(tmp_path / "train.csv", index=False)
    data = {"train": str(tmp_path / "train.csv"), "target": "y", "split": "random"}
    config = ConfigDocument({"data": data, **blocks}, {}).validate(Config)
    return resolve_config(config, load_splits(config), budget)


@pytest.mark.parametrize("as_text", [True, False], ids=["categories", "integer codes"])
def test_default_portfolio_encodes_the_targets_of_many_categories(tmp_path, as_text):
    portfolio = resolve_default(tmp_path, make_coded_table(as_text, True)).model.portfolio
    assert portfolio.candidates["target_encoded"].layers[0].target_encoding.columns == ["shop"]
    assert "target_encoded" not in resolve_default(tmp_path, make_table("regression", 700)).model.portfolio.candidates


@pytest.mark.parametrize(
    "blocks",
    [
        {"model": {"portfolio": False}},
        {"model": {"ensemble": 4}},
        {"training": {"epochs": 5}},
        {"optimizer": {"learning_rate": 0.1}},
        {"regularizer": {"weight_decay": 0.1}},
    ],
    ids=str,
)
def test_explicit_hyperparameter_replaces_the_default_portfolio(tmp_path, blocks):
    assert not resolve_default(tmp_path, make_table("regression", 700), **blocks).model.portfolio


def test_large_table_has_a_muon_candidate_unless_the_batch_size_is_set(tmp_path):
    table = make_table("regression", 8200)
    members = resolve_default(tmp_path, table, model={"output": "linear"}).members
    assert {member.candidate for member in members if member.optimizer.type == "muon"} == {"low_noise"}
    assert len({(member.optimizer.beta2, member.optimizer.schedule.type) for member in members}) == 1
    members = resolve_default(tmp_path, table, model={"output": "linear"}, training={"batch_size": 32}).members
    assert {(member.optimizer.type, member.training.batch_size) for member in members} == {("adamw", 32)}


def test_high_budget_keeps_the_batch_size_of_the_config(tmp_path):
    config = resolve_default(tmp_path, make_table("classification", 700), TIERS[-1].budget, training={"batch_size": 32})
    assert {member.training.batch_size for member in config.members} == {32}


def test_high_budget_adds_no_networks_beyond_the_memory_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("nntrain.config.defaults.portfolio.MAX_TIER_WEIGHTS", 3_000_000)
    table = make_table("classification", 700)
    default, largest = (resolve_default(tmp_path, table, budget) for budget in (1, TIERS[-1].budget))
    assert count_networks(default) < count_networks(largest) <= 3_000_000 / (2 * 128 * 128)


def test_default_warm_start_keeps_the_folds_of_its_source_and_the_batch_size_of_the_config(tmp_path, caplog):
    make_table("regression", 600).to_csv(tmp_path / "train.csv", index=False)
    portfolio = {"candidates": {"a": {"batch_size": 256}}}
    source_config = make_config(tmp_path / "train.csv", ensemble=10, portfolio=portfolio) | {"training": {"epochs": 1}}
    nntrain.fit(source_config, out=tmp_path / "source")
    config = ConfigDocument({"data": source_config["data"], "training": {"batch_size": 32}}, {}).validate(Config)
    resolved = plan_fit(config, init_from=tmp_path / "source").config
    assert (resolved.model.ensemble, resolved.model.folds) == (10, 10)
    assert {(member.candidate, member.training.batch_size) for member in resolved.members} == {("a", 32)}
    assert "different split" not in caplog.text


@pytest.mark.parametrize("row_count", [700, 3000, 8200])
def test_each_tier_contains_the_portfolio_of_the_previous_one(tmp_path, row_count):
    table = make_table("classification", row_count)
    models = [resolve_default(tmp_path, table, tier.budget).model for tier in TIERS]
    for smaller, larger in pairwise(models):
        assert smaller != larger
        assert smaller.portfolio.candidates.items() <= larger.portfolio.candidates.items()
        assert smaller.ensemble <= larger.ensemble
        assert smaller.portfolio.screening_members <= larger.portfolio.screening_members <= larger.folds
        assert smaller.portfolio.max_selected <= larger.portfolio.max_selected


def test_default_portfolio_learns_the_effects_of_integer_codes(tmp_path):
    table = make_coded_table(as_text=False, has_signal=True, row_count=1000)
    table[:600].to_csv(tmp_path / "train.csv", index=False)
    data = {"train": str(tmp_path / "train.csv"), "target": "y", "split": "random"}
    model = nntrain.fit({"data": data}, out=tmp_path / "run")
    assert model.primary_member.candidate == "target_encoded"
    assert model.evaluate(table[600:])["roc_auc"] > 0.88


def test_intervals_of_an_ensemble_that_interpolates_are_not_much_too_wide(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(2600, 5))
    signal = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    table = pd.DataFrame(x).add_prefix("x").assign(y=signal + 0.05 * rng.normal(size=len(x)) * (0.2 + x[:, 0]))
    dense = [{"type": "dense", "units": 64, "activation": name} for name in ("relu", "swish", "swish")]
    layers = [{"type": "embedding", "bins": 16}, {"type": "scale"}, *dense]
    portfolio = {"candidates": {"precise": {"layers": layers, "learning_rate": 0.012, "epoch_factor": 4}}}
    config = {"data": {"train": table[:600], "target": "y"}, "model": {"portfolio": portfolio}}
    assert 0.85 < nntrain.fit(config, out=tmp_path).evaluate(table[600:])["coverage_90"] < 0.97
