"""Training, prediction and export with the heads for counts, amounts, heavy tails and quantiles."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance

import nntrain
from nntrain.errors import ConfigError, DataError
from nntrain.export.model import to_onnx
from nntrain.inspection.gradient_check import check_gradients
from nntrain.network.passes import Objective
from tests.commands import run_cli
from tests.export.runtime import run_onnx_model
from tests.heads.likelihood_cases import HIDDEN_LAYERS, draw_rows, fit_rows, resolve_rows

LOG_LINK_FAMILIES = ["poisson", "negative_binomial", "gamma", "tweedie"]
FAMILIES = [*LOG_LINK_FAMILIES, "student_t", "quantile"]
OUTPUTS = [
    *({"type": family} for family in FAMILIES),
    *({"type": family, "dispersion": "varying"} for family in FAMILIES[1:-1]),
    {"type": "student_t", "degrees_of_freedom": 3.0},
    {"type": "student_t", "dispersion": "varying", "min_scale": 0.3},
    {"type": "quantile", "levels": [0.99, 0.1, 0.7, 0.3]},
]


@pytest.mark.parametrize("output", OUTPUTS, ids=str)
def test_gradient_matches_finite_differences_and_loss_matches_validation(output):
    family = output["type"]
    rows = draw_rows(family, 60, has_exposure=family in LOG_LINK_FAMILIES)
    rows["z"] = np.where(rows["a"] < 1, rows["y"][::-1] * 30, np.nan)
    data = {"target": ["y", "z"], "validation": 0}
    model = {"layers": HIDDEN_LAYERS, "output": output}
    config, splits = resolve_rows(rows, model, data, {"dtype": "float64", "epochs": 1})
    member = config.members[0]
    network = member.build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    checks = check_gradients(network, splits.train, member.build_loss(network, splits.train))
    assert max(check.error for check in checks) < 1e-6
    validation_loss = member.build_trainer(network, splits.train, splits.train).validator()["validation_loss"]
    assert Objective(network, splits.train)(network.get_parameter_vector())[0] == pytest.approx(validation_loss)


@pytest.mark.parametrize(("family", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_glm_coefficients_match_scikit_learn(family, power):
    rows = draw_rows(family, 1000, has_exposure=family == "poisson")
    model = fit_rows(rows, {"layers": [], "output": family}, data={"validation": 0})
    exposures = rows.get("years", np.ones(1000))
    reference = TweedieRegressor(power=power, alpha=0, link="log", solver="newton-cholesky", tol=1e-10)
    reference.fit(np.column_stack([rows["a"], rows["b"]]), rows["y"] / exposures, sample_weight=exposures)
    probes = {"a": [0.0, 1, 0], "b": [0.0, 0, 1], "years": [1.0, 1, 1]}
    intercept, *others = np.log(model.predict(probes)["prediction"])
    assert [intercept, *others - intercept] == pytest.approx([reference.intercept_, *reference.coef_], abs=1e-4)


def test_negative_binomial_glm_recovers_its_constant_dispersion():
    rows = draw_rows("negative_binomial", 3000)
    predicted = fit_rows(rows, {"layers": [], "output": "negative_binomial"}).predict(rows)
    dispersions = (predicted["std"] ** 2 - predicted["prediction"]) / predicted["prediction"] ** 2
    assert np.ptp(dispersions) < 1e-6
    assert dispersions[0] == pytest.approx(0.5, rel=0.15)


@pytest.mark.parametrize("family", FAMILIES)
def test_calibrated_ensemble_covers_new_rows_and_matches_onnx(family):
    has_exposure = family in LOG_LINK_FAMILIES
    spec = {"layers": HIDDEN_LAYERS, "output": family, "ensemble": 2, "distance_aware": True}
    spec |= {"calibrate": True, "conditional_calibration": True}
    blocks = {"training": {"epochs": 15}, "optimizer": {"learning_rate": 0.02}}
    model = fit_rows(draw_rows(family, 1500, has_exposure=has_exposure), spec, **blocks)
    rows = draw_rows(family, 2000, seed=1, has_exposure=has_exposure)
    metrics = model.evaluate(rows)
    assert metrics["coverage_90"] == pytest.approx(0.9, abs=0.035)
    assert metrics["r2"] > 0.2
    inputs = {name: values[:20] for name, values in rows.items() if name != "y"}
    inputs["a"][0] = 30  # outside the training range
    expected = model.predict(inputs)
    actual = run_onnx_model(to_onnx(model), {name: values[:, None] for name, values in inputs.items()})
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-5)


def test_quantiles_never_cross_and_are_scored_by_pinball_loss():
    levels = [0.1, 0.45, 0.55, 0.9]
    rows = draw_rows("gamma", 500)
    model = fit_rows(rows, {"layers": HIDDEN_LAYERS, "output": {"levels": levels}}, training={"epochs": 5})
    extreme = model.predict({"a": np.linspace(-1e3, 1e3, 101), "b": np.zeros(101)})
    assert list(extreme) == ["prediction", "q0.1", "q0.45", "q0.55", "q0.9"]
    assert (np.diff([extreme[name] for name in ("q0.1", "q0.45", "prediction", "q0.55", "q0.9")], axis=0) >= 0).all()
    predicted = model.predict(rows)
    metrics = model.evaluate(rows)
    expected = np.mean([mean_pinball_loss(rows["y"], predicted[f"q{level}"], alpha=level) for level in levels])
    assert metrics["pinball_loss"] == pytest.approx(expected)
    assert "nll" not in metrics
    with pytest.raises(ConfigError, match=r"--quantiles.*not 0\.2"):
        model.predict(rows, quantiles=[0.2])
    with pytest.raises(ConfigError, match="--samples"):
        model.predict(rows, samples=3)


@pytest.mark.parametrize(
    ("family", "value", "reason"),
    [("poisson", 2.5, "is not an integer"), ("gamma", 0, "is 0"), ("tweedie", -1, "is negative")],
)
def test_target_outside_support_names_the_cell_in_training_and_evaluation(family, value, reason):
    rows = draw_rows(family, 50)
    spec = {"layers": [], "output": family}
    model = fit_rows(rows, spec)
    rows["y"][6] = value
    with pytest.raises(DataError, match=f"row 7, column 'y'.*{reason}"):
        model.evaluate(rows)
    with pytest.raises(DataError, match=f"row 7, column 'y'.*{reason}"):
        fit_rows(rows, spec)


@pytest.mark.parametrize(("family", "column", "unit"), [("poisson", "years", 1e18), ("gamma", "y", 1e-20)])
def test_fit_is_independent_of_the_units_of_the_exposure_and_the_target(family, column, unit):
    rows = draw_rows(family, 200, has_exposure=True)
    rescaled_rows = rows | {column: rows[column] * unit}
    expected, actual = (
        fit_rows(data, {"layers": HIDDEN_LAYERS, "output": family}, training={"epochs": 3}).evaluate(data)["deviance"]
        for data in (rows, rescaled_rows)
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_exposure_scales_the_mean_and_must_be_positive():
    rows = draw_rows("poisson", 200, has_exposure=True)
    model = fit_rows(rows, {"layers": HIDDEN_LAYERS, "output": "poisson"}, training={"epochs": 2})
    means = model.predict({"a": [0.5, 0.5], "b": [1.0, 1.0], "years": [0.25, 100]})["prediction"]
    assert means[1] / means[0] == pytest.approx(400, rel=1e-5)
    with pytest.raises(DataError, match="years"):
        model.predict({"a": 0.5, "b": 1.0})
    with pytest.raises(DataError, match=r"row 2, column 'years'.*not a valid exposure"):
        model.predict({"a": [0.5, 0.5], "b": [1.0, 1.0], "years": [1, 0]})
    with pytest.raises(ConfigError, match="'years' is the exposure"):
        fit_rows(rows, {"layers": [], "monotone": {"years": "increasing"}})
    with pytest.raises(ConfigError, match="requires a count or an amount"):
        fit_rows(rows, {"layers": [], "output": "linear"})


@pytest.mark.parametrize("family", ["negative_binomial", "quantile"])
def test_commands_support_the_head(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    has_exposure = family != "quantile"
    rows = pd.DataFrame(draw_rows(family, 150, has_exposure=has_exposure)).drop(columns="b")
    rows.to_csv("rows.csv", index=False)
    overrides = ["data.train=rows.csv", "data.target=y", "model.layers=[]", f"model.output={family}"]
    overrides += ["data.exposure=years"] if has_exposure else []
    for arguments in (("fit", *overrides, "--out", "run"), ("report", "run"), ("cv", *overrides, "--out", "cv")):
        result = run_cli(*arguments)
        assert result.exit_code == 0, result.err
    if has_exposure:
        expected = mean_poisson_deviance(rows.y, nntrain.load("run").predict(rows)["prediction"])
        assert nntrain.load("run").evaluate("rows.csv")["deviance"] == pytest.approx(expected)
        predicted = pd.read_csv("cv/predictions.csv").sort_values("row").prediction
        assert mean_poisson_deviance(rows.y, predicted) < 1.2 * expected
