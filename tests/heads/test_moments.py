"""The automatic choice of a head, and the head that fits the mean and the variance."""

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.config.config import Config
from nntrain.errors import ConfigError, DataError
from nntrain.export.model import to_onnx
from nntrain.inspection.gradient_check import check_gradients
from nntrain.io.migration import migrate_settings
from nntrain.runs.plan import plan_fit
from tests.commands import run_cli
from tests.export.runtime import run_onnx_model
from tests.heads.likelihood_cases import HIDDEN_LAYERS, draw_rows, fit_rows, resolve_rows

QUICK_FIT = {"model": {"ensemble": 2}, "training": {"epochs": 12}}


def select_head(rows, model=None, **blocks):
    return resolve_rows(rows, model or {}, **blocks)[0].model.output


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gamma", "tweedie"])
def test_head_with_exposure_is_selected_from_support_and_held_out_rows(family):
    rows = draw_rows(family, 3000, has_exposure=True)
    rows["y"] = np.random.default_rng(0).poisson(rows["years"]) if family == "poisson" else rows["y"]
    head = select_head(rows)
    assert (head.type, head.moments) == (family, None)


def plan_with_exposure(rows, **data):
    """Return the plan of a default fit with an exposure, after checking that its resolved config repeats it."""
    config = Config.model_validate({"data": {"train": "-", "target": "y", "exposure": "years", **data}})
    plan = plan_fit(config, rows)
    replayed = plan_fit(plan.config.settings, rows)
    assert replayed.config.settings == plan.config.settings
    assert replayed.splits.encoder.schema.targets == plan.splits.encoder.schema.targets
    np.testing.assert_array_equal(replayed.splits.train.targets, plan.splits.train.targets)
    return plan


def test_head_with_exposure_admits_the_targets_of_the_test_rows():
    rows = draw_rows("gamma", 200, has_exposure=True)
    plan = plan_with_exposure(rows, test=0.2)
    assert plan.config.model.output.type == "gamma"
    rows["y"][plan.splits.test.row_indices[0]] = 0
    assert plan_with_exposure(rows, test=0.2).config.model.output.type == "tweedie"


def test_signed_target_beside_a_count_with_exposure_has_a_linear_head(caplog):
    rows = draw_rows("poisson", 200, has_exposure=True)
    rows["change"] = 1000 * draw_rows("linear", 200)["y"]
    plan = plan_with_exposure(rows, target=["y", "change"])
    assert plan.config.model.outputs["change"].type == "linear"
    assert plan.splits.train.targets[:, 1].std() == pytest.approx(1, rel=0.1)
    assert "'change' has negative values" in caplog.text
    with pytest.raises(DataError, match=r"'change'.*is negative"):
        plan_with_exposure(rows, target="change")


@pytest.mark.parametrize("family", ["negative_binomial", "gamma", "tweedie", "linear"])
def test_head_is_selected_only_without_layers(family):
    rows = draw_rows(family, 600)
    head = select_head(rows)
    assert (head.type, head.moments.varying) == (family, True)
    migrated = migrate_settings({}, 2)["model"]
    for other in (select_head(rows, {"layers": HIDDEN_LAYERS}), select_head(rows, migrated)):
        assert (other.type, other.moments) == ("linear", None)


def test_each_of_several_targets_has_its_own_head():
    rows = draw_rows("gamma", 400) | {"count": draw_rows("negative_binomial", 400)["y"]}
    rows["count"][::3] = np.nan
    config, _ = resolve_rows(rows, {}, {"target": ["y", "count"]})
    assert [spec.type for spec in config.model.outputs.values()] == ["gamma", "negative_binomial"]


def test_line_search_uses_no_moments():
    rows = draw_rows("gamma", 400)
    assert select_head(rows, optimizer="lbfgs").moments is None
    with pytest.raises(ConfigError, match="requires a fixed loss"):
        fit_rows(rows, {"output": {"type": "gamma", "moments": {}}}, optimizer="lbfgs")


@pytest.mark.parametrize("family", ["linear", "tweedie"])
def test_gradient_matches_finite_differences(family):
    model = {"layers": HIDDEN_LAYERS, "output": {"type": family, "moments": {"std": 0.5, "variance_power": 1.5}}}
    config, splits = resolve_rows(draw_rows(family, 80), model, training={"dtype": "float64"}, optimizer="adam")
    member = config.members[0]
    network = member.build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    vector = network.get_parameter_vector()
    network.set_parameter_vector(vector + np.random.default_rng(0).normal(0, 0.3, len(vector)))
    checks = check_gradients(network, splits.train, member.build_loss(network, splits.train))
    assert max(check.error for check in checks) < 1e-6


def test_intervals_follow_the_noise_of_a_real_target():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 1500))
    model = fit_rows({"a": a, "b": b, "y": a + rng.normal(0, np.where(b > 0, 1, 0.2))}, **QUICK_FIT)
    assert model.predict({"a": [0.0, 0.0], "b": [-1.0, 1.0]})["std"] == pytest.approx([0.2, 1], rel=0.3)


@pytest.mark.parametrize(
    ("family", "row_count"), [("negative_binomial", 600), ("gamma", 60), ("tweedie", 600), ("linear", 600)]
)
def test_predictions_stay_in_the_support_and_match_onnx(family, row_count):
    model = fit_rows(draw_rows(family, row_count), **QUICK_FIT)
    inputs = {"a": np.linspace(-20, 20, 41), "b": np.zeros(41)}
    expected = model.predict(inputs, quantiles=[0.01], samples=2)
    assert (np.min(list(expected.values())) >= 0) == (family != "linear")
    actual = run_onnx_model(to_onnx(model), {name: values[:, None] for name, values in inputs.items()})
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=1e-5)
    new_rows = draw_rows(family, 1000, seed=1)
    assert model.evaluate(new_rows)["coverage_90"] == pytest.approx(0.9, abs=0.08)
    new_rows["y"][0] = -1  # the user did not promise the support, so such a row is scored
    assert model.evaluate(new_rows)["rmse"] > 0


def test_positive_trend_extrapolates_linearly():
    x = np.random.default_rng(0).uniform(0, 1, 400)
    model = fit_rows({"x": x, "y": 10 + 100 * x + np.random.default_rng(1).normal(size=400)}, **QUICK_FIT)
    assert model.spec.output.type == "gamma"
    assert model.predict({"x": [2.0]})["prediction"][0] == pytest.approx(210, abs=3)


def test_recorded_config_repeats_the_run_and_warm_start_keeps_the_head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pd.DataFrame(draw_rows("tweedie", 400))
    rows.to_csv("rows.csv", index=False)
    rows[:100].to_csv("few.csv", index=False)
    overrides = ["data.target=y", "model.ensemble=2", "training.epochs=2", "training.threads=1"]
    for arguments in (
        ["data.train=rows.csv", *overrides, "--out", "first"],
        ["first/config.yaml", "--out", "second"],
        ["data.train=few.csv", *overrides, "--init-from", "first", "--out", "warm"],
    ):
        result = run_cli("fit", *arguments)
        assert result.exit_code == 0, result.err
    first, second, warm = map(nntrain.load, ("first", "second", "warm"))
    np.testing.assert_array_equal(first.predict(rows)["std"], second.predict(rows)["std"])
    assert warm.spec.output == first.spec.output


def test_calibration_allows_for_duplicates_of_training_rows(monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(330, 21))).add_prefix("x").rename(columns={"x0": "y"})
    rows = pd.concat([rows, rows[:100]], ignore_index=True)
    model = fit_rows(rows, **QUICK_FIT)
    monkeypatch.setattr("nntrain.model.duplicate_calibration.MIN_RATIO", 1.0)
    assert not model.spec.output.moments.varying
    assert 0.5 < model.calibration / fit_rows(rows, **QUICK_FIT).calibration < 0.99
