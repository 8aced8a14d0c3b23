"""Monotone constraints on trained models, from raw columns to `predict` and ONNX."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear

import nntrain
from nntrain.errors import ConfigError
from nntrain.export.model import to_onnx
from tests.export.runtime import run_onnx_model
from tests.export.test_model import build_input_feed
from tests.networks import make_dense_spec

pytestmark = pytest.mark.usefixtures("working_directory")
ROW_COUNT = 300
DIRECTIONS = {"age": "increasing", "price": "decreasing"}
SMALL_LAYERS = {"model.layers": [make_dense_spec()]}
GRID = np.unique([*np.linspace(-5, 5, 101), *np.logspace(0, 30, 60), *-np.logspace(0, 30, 60), -1e300, 1e300])
FLOAT64_ROUNDING = 1e-14  # of the average over the members


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_table(rng):
    """Return inputs with missing values and an outlier, and targets that violate `DIRECTIONS` in parts of the range."""
    age, free, noise = rng.normal(size=(3, ROW_COUNT))
    price = rng.lognormal(size=ROW_COUNT)
    site = rng.choice(["a", "b"], ROW_COUNT)
    latent = age + 2 * np.sin(3 * age) + np.where(site == "a", 1, -0.5) * np.log(price) + age * free + 0.3 * noise
    age[::9] = np.nan
    price[1] = 999_999
    inputs = {"site": site, "free": free, "age": age, "price": price}
    targets = {"number": latent, "amount": np.exp(latent / 4), "label": np.where(latent > 0, "yes", "no")}
    targets["count"] = rng.poisson(20 * targets["amount"])
    return inputs, targets | {"grade": np.array(["low", "mid", "top"])[np.digitize(latent, [-1, 1])]}


def fit_model(inputs, target, directions=DIRECTIONS, init_from=None, **overrides):
    overrides = {"training.epochs": 6, "training.threads": 1, "model.ensemble": 2, "model.folds": 2} | overrides
    config = {"data": {"train": inputs | {"y": target}, "target": "y"}, "model": {"monotone": directions}}
    return nntrain.fit(config, overrides, init_from=init_from)


def iter_relative_steps(model, inputs, exports):
    """Yield the changes along `GRID` in each of `DIRECTIONS`, from `predict` and, if `exports` is set, from ONNX."""
    proto = to_onnx(model) if exports else None
    for name, direction in DIRECTIONS.items():
        columns = {key: np.repeat(values[:10], len(GRID)) for key, values in inputs.items()}
        columns[name] = np.tile(GRID if direction == "increasing" else -GRID, 10)
        predictions = model.predict(columns)
        results = [predictions.get("probability_yes", predictions["prediction"])]
        if exports:
            outputs = run_onnx_model(proto, build_input_feed(columns))
            results.append(outputs["probabilities"][:, 1] if "probabilities" in outputs else outputs["prediction"])
        for values in results:
            curves = values.reshape(10, -1)
            yield np.diff(curves) / np.abs(curves).max(1, keepdims=True)


def assert_monotone(model, inputs, exports=True):
    assert all(steps.min() >= -FLOAT64_ROUNDING for steps in iter_relative_steps(model, inputs, exports))


@pytest.mark.parametrize(
    ("target", "overrides"),
    [
        ("number", {}),
        ("amount", {}),
        ("label", {}),
        ("amount", {"data.target_transform": "log", "model.distance_aware": True}),
        ("amount", {"data.target_transform": "log", "model.output.components": 1}),
        ("number", {"model.output.components": 1}),
        ("count", {"data.task": "regression"}),
        ("count", {"model.output": "poisson", "model.layers": []}),
        ("count", {"model.output": {"type": "negative_binomial", "dispersion": "varying"}}),
        ("count", {"model.output": "tweedie"}),
        ("amount", {"model.output": {"type": "gamma", "dispersion": "varying"}}),
        ("number", {"model.output": {"type": "student_t", "dispersion": "varying"}}),
        ("number", {"model.output": "quantile"}),
        ("label", {"data.scaling": "robust"}),
        *(("number", SMALL_LAYERS | {"optimizer": name}) for name in ("sgd", "momentum", "lbfgs", "cg", "scg")),
    ],
)
def test_saved_model_is_monotone_far_outside_the_data(rng, target, overrides):
    inputs, targets = generate_table(rng)
    assert_monotone(nntrain.load(fit_model(inputs, targets[target], **overrides).run), inputs)


def test_text_column_may_feed_the_output_layer(rng):
    inputs, targets = generate_table(rng)
    inputs["note"] = np.array(
        [" ".join(words) for words in rng.choice(["late", "paid", "new", "card"], (ROW_COUNT, 5))]
    )
    model = fit_model(inputs, targets["label"], **{"data.columns": {"note": "text"}, "model.text_layer": "output"})
    assert_monotone(model, inputs, exports=False)


def test_warm_start_from_a_model_that_violates_the_constraints(rng):
    inputs, targets = generate_table(rng)
    source = fit_model(inputs, targets["number"], None)
    assert all(steps.min() < -1e-3 for steps in iter_relative_steps(source, inputs, exports=False))
    reordered = dict(reversed(inputs.items()))
    assert_monotone(fit_model(reordered, targets["number"], init_from=source.run), inputs)


def test_linear_model_matches_bounded_least_squares(rng):
    x = rng.normal(size=(ROW_COUNT, 3))
    y = x @ [2, 1, -3] + rng.normal(size=ROW_COUNT)
    inputs = dict(zip(["age", "price", "free"], x.T, strict=True))
    model = nntrain.fit(
        {"data": {"train": inputs | {"y": y}, "target": "y", "validation": 0.0}},
        {"model.layers": [], "model.monotone": DIRECTIONS},
    )
    design = np.column_stack([x, np.ones(ROW_COUNT)])
    bounds = [0, -np.inf, -np.inf, -np.inf], [np.inf, 0, np.inf, np.inf]
    np.testing.assert_allclose(model.predict(inputs)["prediction"], design @ lsq_linear(design, y, bounds).x, atol=0.01)


def test_trend_is_precise_and_extends_beyond_the_data(rng):
    age, free = rng.random((2, ROW_COUNT))
    y = 100 * age + 50 * free - 75 + 0.1 * rng.normal(size=ROW_COUNT)
    model = fit_model({"age": age, "free": free}, y, {"age": "increasing"})
    predicted = model.predict({"age": [-2, 0.3, 0.6, 3], "free": [0.5] * 4})
    np.testing.assert_allclose(predicted["prediction"], [-250, -20, 10, 250], atol=0.3)
    assert predicted["std"][3] > 2 * predicted["std"][2]


def test_constrained_columns_interact_with_each_other_and_with_free_columns(rng):
    def generate_rows(row_count):
        age, price, free = rng.random((3, row_count))
        return {"age": age, "price": price, "free": free}, age * (1 - price) * (1 + free)

    model = fit_model(*generate_rows(2 * ROW_COUNT), **{"training.epochs": 30})
    inputs, expected = generate_rows(ROW_COUNT)
    # The best model without a product of age and price has an RMSE of 0.127.
    assert np.sqrt(np.mean((model.predict(inputs)["prediction"] - expected) ** 2)) < 0.05


@pytest.mark.parametrize(
    ("column", "target", "overrides", "message"),
    [
        ("site", "number", {}, "model.monotone.site: requires a number column, but 'site' is a category column"),
        ("agee", "number", {}, "no column 'agee'; did you mean 'age'"),
        ("y", "number", {}, "'y' is a target"),
        ("age", "number", {"data.ignore": ["age"]}, "'age' is not an input"),
        ("age", "grade", {}, "2 classes, but 'y' has 3 classes"),
        ("age", "number", {"model.output": "mixture"}, "mixture of 3 output is not monotone"),
        ("age", "label", {"model.output": "mixture"}, "is not monotone"),
        ("age", "label", {"regularizer.weight_decay": "evidence"}, "conflicts with weight_decay 'evidence'"),
    ],
)
def test_unsupported_constraint_is_a_config_error(rng, column, target, overrides, message):
    inputs, targets = generate_table(rng)
    with pytest.raises(ConfigError, match=message):
        fit_model(inputs, targets[target], {column: "increasing"}, **overrides)
