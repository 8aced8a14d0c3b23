"""`predict --explain`: completeness, exactness for linear models, and agreement with exact Shapley values."""

import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import nntrain
from nntrain.data.inference_data import read_batches
from nntrain.distributions.functions import differentiate_by_logits
from nntrain.model.attribution.outputs import OutputFunction, select_outputs
from nntrain.model.attribution.paths import sample_paths
from nntrain.model.reference import summarize_training_rows
from tests.commands import run_cli, write_csv
from tests.images import CONV_LAYERS, write_class_directories, write_image
from tests.texts import make_messages
from tests.tiny_backbones import write_backbone

HIDDEN_LAYERS = [{"type": "embedding", "bins": 8, "most_one_hot": 3}, {"type": "dense", "units": 12}]
TRAINING = {"threads": 1, "epochs": 25, "batch_size": 32}
OPTIMIZER = {"type": "adam", "learning_rate": 0.01}


def make_table(row_count=300, seed=0):
    """Return inputs of every kind of table column, and a signal that depends on `x`, `kind` and `city`."""
    rng = np.random.default_rng(seed)
    x, unused = rng.normal(size=(2, row_count))
    cities = rng.choice(6, row_count, p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1])
    table = pd.DataFrame(
        {
            "x": x,
            "kind": rng.choice(["a", "b", "c"], row_count, p=[0.6, 0.3, 0.1]),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, row_count), "D"),
            "city": [f"city {index}" for index in cities],
            "unused": np.where(rng.random(row_count) < 0.1, np.nan, unused),
        }
    )
    return table, 2 * x + (table["kind"] == "b").to_numpy() + 0.3 * cities + rng.normal(0, 0.3, row_count)


@pytest.fixture
def fit(tmp_path):
    def fit(train, model, target="y", data=None, **blocks):
        data = {"train": train, "target": target, "split": "random", "validation": 0.2} | (data or {})
        config = {"data": data, "model": model, "training": TRAINING, "optimizer": OPTIMIZER} | blocks
        return nntrain.fit(config, out=tmp_path / "run")

    return fit


def explain(model, rows, prefix=""):
    """Return all columns of `predict`, and a frame of the contributions with `prefix`, by input column."""
    columns = pd.DataFrame(model.predict(rows, explain=True))
    prefix += "contribution_"
    names = [name for name in columns if name.startswith(prefix)]
    return columns, columns[names].rename(columns=lambda name: name.removeprefix(prefix))


def assert_complete(contributions, outputs):
    np.testing.assert_allclose(contributions.sum(axis=1, skipna=False), outputs, rtol=1e-9, atol=1e-9)


def compute_shapley_values(predict, rows, background):
    """Return the exact (rows, columns) interventional Shapley values of `predict` for the arrays of numbers."""
    column_count = rows.shape[1]
    masks = (np.arange(1 << column_count)[:, None] >> np.arange(column_count)) & 1 > 0
    hybrids = np.where(masks[:, None, None], rows[:, None], background)
    values = predict(hybrids.reshape(-1, column_count)).reshape(hybrids.shape[:3]).mean(2)
    weights = np.array([1 / (column_count * math.comb(column_count - 1, size)) for size in range(column_count)])
    absent = [np.flatnonzero(~mask) for mask in masks.T]
    return np.column_stack(
        [
            weights[masks[sets].sum(1)] @ (values[sets + (1 << index)] - values[sets])
            for index, sets in enumerate(absent)
        ]
    )


def compute_marginal_effects(model, rows, background, name):
    """Return the prediction minus its mean over the `background` values of `name`, the Shapley value if additive."""
    hybrids = rows.loc[rows.index.repeat(len(background))].assign(**{name: np.tile(background[name], len(rows))})
    return model.predict(rows)["prediction"] - model.predict(hybrids)["prediction"].reshape(len(rows), -1).mean(1)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": []},
        {"layers": [], "ensemble": 3},
        {"layers": [{"type": "embedding", "bins": 0, "most_one_hot": 3}]},
        {"layers": [], "monotone": {"x": "increasing"}},
    ],
    ids=["one-hot", "ensemble", "embedding", "monotone"],
)
def test_contributions_of_linear_model_are_exact(fit, settings):
    table, signal = make_table(67)
    table["review"] = make_messages((signal > 1).astype(int))
    table["title"] = make_messages(np.arange(len(table)) % 2, seed=1)
    data = {"validation": 0, "scaling": "standard", "columns": {"review": "text", "title": "text"}}
    model = fit(table.assign(y=signal), settings | {"output": "linear"}, data=data)
    rows = make_table(3, seed=1)[0].assign(review=table["review"][:3], title=["", "unseen", table["title"][0]])
    rows.loc[0, ["city", "unused"]] = "unseen", np.nan

    _, contributions = explain(model, rows)

    assert list(contributions) == ["base", *table]
    np.testing.assert_allclose(contributions["base"], model.predict(table)["prediction"].mean(), atol=1e-4)
    for name in table:
        np.testing.assert_allclose(contributions[name], compute_marginal_effects(model, rows, table, name), atol=1e-4)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_default_model_ranks_columns_as_exact_shapley_values(tmp_path, task):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 8))
    x[:, 1] += x[:, 0]
    y = 3 * x[:, 0] + 2 * np.sin(x[:, 1]) + 1.5 * x[:, 2] * x[:, 3] + np.abs(x[:, 4]) + x[:, 5:] @ [0.7, 0.4, 0.2]
    output_name = "prediction" if task == "regression" else "probability_1"
    train = {f"x{index}": column for index, column in enumerate(x.T)} | {
        "y": y if task == "regression" else 1 * (y > 1)
    }
    config = {
        "data": {"train": train, "target": "y"},
        "model": {"ensemble": 2},
        "training": {"threads": 1, "epochs": 15},
    }
    model = nntrain.fit(config, out=tmp_path)
    expected = compute_shapley_values(lambda rows: model.predict(rows)[output_name], x[:10], x[10:50])

    columns, contributions = explain(model, x[:10])

    assert_complete(contributions, columns[output_name])
    actual = contributions.drop(columns="base").to_numpy()
    assert np.mean([spearmanr(*pair).statistic for pair in zip(actual, expected, strict=True)]) > 0.9
    assert spearmanr(np.abs(actual).mean(0), np.abs(expected).mean(0)).statistic > 0.9


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"output": "linear"}, {"target_transform": "log"}),
        ({"output": "linear", "linear_path": True}, {"scaling": "asinh"}),
        ({"output": "linear", "linear_path": True, "monotone": {"x": "increasing"}}, {"scaling": "asinh"}),
        ({"output": "linear", "monotone": {"x": "increasing", "unused": "decreasing"}}, {}),
        ({"output": {"type": "mixture", "components": 1}, "calibrate": True, "ensemble": 2}, {}),
        ({"output": "student_t"}, {}),
        ({"output": {"type": "mixture", "components": 2}}, {}),
        ({"output": {"type": "quantile", "levels": [0.1, 0.9]}}, {}),
        *(({"output": name}, {}) for name in ("poisson", "negative_binomial", "gamma", "tweedie")),
    ],
    ids=str,
)
def test_numeric_heads_attribute_prediction_to_informative_columns(fit, settings, data):
    table, signal = make_table()
    counts = np.rint(10 * np.exp(signal / 4)) + 1
    model = fit(table.assign(y=counts), {"layers": HIDDEN_LAYERS} | settings, data=data | {"task": "regression"})
    rows = table[:20]

    columns, contributions = explain(model, rows)

    assert_complete(contributions, columns["prediction"])
    assert contributions["base"][0] == pytest.approx(model.predict(table)["prediction"].mean(), rel=0.06)
    for name in table:
        errors = contributions[name] - compute_marginal_effects(model, rows, table[:100], name)
        assert np.abs(errors).mean() < 0.15 * counts.std()


@pytest.mark.parametrize(("output", "class_count"), [("sigmoid", 2), ("softmax", 2), ("softmax", 4), ("mixture", 2)])
def test_classes_sum_to_probability_of_second_or_predicted_class(fit, output, class_count):
    table, signal = make_table()
    labels = pd.qcut(signal, class_count, labels=list("abcd")[:class_count]).astype(str)
    model = fit(table.assign(y=labels), {"layers": HIDDEN_LAYERS, "output": output, "calibrate": True, "ensemble": 2})

    columns, contributions = explain(model, table)

    probabilities = columns.filter(like="probability_")
    assert_complete(contributions, probabilities.max(axis=1) if class_count > 2 else columns["probability_b"])
    assert contributions.drop(columns="base").abs().mean().idxmax() == "x"
    np.testing.assert_allclose(contributions["base"], 1 / class_count, atol=0.1)


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_contributions_refer_to_a_positive_class_that_sorts_first(fit, output):
    table, signal = make_table()
    train = table.assign(y=np.where(signal > 2, "fraud", "legit"))
    model = fit(train, {"layers": [], "output": output}, data={"positive_class": "fraud"})

    columns, contributions = explain(model, table)

    assert_complete(contributions, columns["probability_fraud"])
    assert np.corrcoef(contributions["x"], table["x"])[0, 1] > 0.7


def test_secants_of_softmax_match_finite_differences_and_total_change(fit):
    table, signal = make_table(60)
    model = fit(table.assign(y=pd.qcut(signal, 3, labels=list("abc")).astype(str)), {"layers": []})
    function = OutputFunction(model.head, None, 1.7, has_class_scores=False)
    starts, stops = np.random.default_rng(0).normal(0, 5, (2, 6, 3))
    indices = np.arange(6)[:, None] % 3

    def compute_selected(logits):
        return select_outputs(function.compute_outputs(logits), indices)

    gradients = differentiate_by_logits(compute_selected, starts)
    np.testing.assert_allclose(function.compute_secants(starts, starts, indices), gradients, atol=1e-8)
    changes = function.compute_secants(starts, stops, indices) @ (stops - starts)[:, :, None]
    np.testing.assert_allclose(changes[:, 0], compute_selected(stops) - compute_selected(starts), atol=1e-12)


def test_perceptron_sums_to_score(fit):
    table, signal = make_table()
    model = fit(table.assign(y=np.where(signal > 1, "yes", "no")), {"layers": [], "output": "perceptron"})

    columns, contributions = explain(model, table)

    assert_complete(contributions, columns["score"])
    assert list(columns["score"] > 0) == list(columns["prediction"] == "yes")
    assert np.corrcoef(contributions["x"], table["x"])[0, 1] > 0.9999


def test_laplace_posterior_sums_to_moderated_probability(fit):
    table, signal = make_table(100)
    train = table[["x", "kind"]].assign(y=np.where(signal > 1, "yes", "no"))
    settings = {"layers": [{"type": "dense", "units": 2, "activation": "tanh"}]}
    blocks = {"regularizer": {"weight_decay": "evidence"}, "optimizer": {"type": "lbfgs"}, "training": {"threads": 1}}

    columns, contributions = explain(fit(train, settings, **blocks), table)

    assert_complete(contributions, columns["probability_yes"])
    assert spearmanr(contributions["x"], table["x"]).statistic > 0.95


@pytest.mark.parametrize("kinds", [("number", "number"), ("label", "label"), ("number", "label")], ids="-".join)
def test_each_target_has_its_own_contributions(fit, kinds):
    table, _ = make_table()
    signals = {"first": table["x"], "second": (table["kind"] == "a") - 0.5 + 0.01 * table["x"]}
    targets = {
        name: signal if kind == "number" else np.where(signal > 0, "yes", "no")
        for (name, signal), kind in zip(signals.items(), kinds, strict=True)
    }
    model = fit(table.assign(**targets), {"layers": HIDDEN_LAYERS}, list(targets))

    for name, kind, source in zip(targets, kinds, ("x", "kind"), strict=True):
        columns, contributions = explain(model, table, f"{name}_")
        assert_complete(contributions, columns[f"{name}_prediction" if kind == "number" else f"{name}_probability_yes"])
        assert contributions.drop(columns="base").abs().mean().idxmax() == source


def test_exposure_is_a_column(fit):
    table, signal = make_table()
    table["years"] = np.random.default_rng(1).uniform(1, 5, len(table))
    train = table.assign(y=np.rint(table["years"] * np.exp(2 + signal / 10)))
    model = fit(train, {"layers": [], "output": "poisson"}, data={"exposure": "years"})

    columns, contributions = explain(model, table[:20])

    assert_complete(contributions, columns["prediction"])
    expected = compute_marginal_effects(model, table[:20], table, "years")
    assert np.abs(contributions["years"] - expected).mean() < 0.15 * np.abs(expected).mean()


def test_members_count_by_weight_with_any_architecture(fit):
    table, signal = make_table()
    linear = fit(table.assign(y=signal), {"layers": [], "output": "linear"})
    additive = fit(table.assign(y=signal), {"layers": HIDDEN_LAYERS[:1], "output": "linear"})
    additive.members[0].network.output_layer.weight.view(additive.members[0].network.storage)[:] *= -1
    members = [replace(linear.members[0], weight=0.01), replace(additive.members[0], weight=3)]
    expected = np.average([explain(model, table)[1] for model in (linear, additive)], 0, [0.01, 3])

    _, contributions = explain(replace(linear, members=members), table)

    np.testing.assert_allclose(contributions, expected, atol=1e-4)


def test_paths_cover_each_reference_row_once():
    paths = sample_paths(np.array([0.5, 0.3, 0.2]), column_count=3)
    assert [len(member.positions) for member in paths] == [16, 10, 6]
    assert sorted(int(32 * level) for member in paths for level in member.reference_levels) == list(range(32))


def test_row_is_explained_independently_of_its_batch(fit, threads, monkeypatch):
    table, signal = make_table()
    model = fit(table.assign(y=signal), {"layers": HIDDEN_LAYERS})
    model.members[0].threads = threads
    single_row = explain(pickle.loads(pickle.dumps(model)), table[250:251])[1]
    monkeypatch.setattr("nntrain.model.attribution.paths.MAX_CHUNK_VALUES", 1)

    np.testing.assert_allclose(explain(model, table)[1][250:251], single_row, atol=1e-4)
    assert list(explain(model, table[:0])[1]) == list(single_row)


@pytest.mark.parametrize("row_count", [4, 37, 1500])
def test_reference_has_training_means_and_no_training_row(fit, row_count):
    x = np.random.default_rng(0).lognormal(size=(row_count, 3))
    x[:, 1] += 3 * x[:, 0]
    train = {"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "y": x.sum(1)}
    model = fit(train, {"layers": []}, data={"validation": 0}, training={"threads": 1, "epochs": 1})
    [batch] = read_batches(model.encoder, train, {}, with_targets=False)
    encoded = batch.dataset.numeric

    reference = summarize_training_rows(model.encoder, batch.dataset)["numeric"]

    np.testing.assert_allclose(reference, nntrain.load(model.run).reference["numeric"], atol=1e-6)
    np.testing.assert_allclose(reference.mean(0), encoded.mean(0, float), atol=1e-9)
    assert not np.isin(reference.astype(np.float32), encoded).any()
    if row_count > 1000:
        assert spearmanr(reference[:, :2]).statistic == pytest.approx(spearmanr(x[:, :2]).statistic, abs=0.2)


def test_command_needs_only_model_file_and_renames_column_base(fit, tmp_path):
    table, signal = make_table(50)
    model = fit({"base": table["x"], "kind": table["kind"], "y": signal}, {"layers": []})
    model.save(tmp_path / "model.h5")
    write_csv(tmp_path / "new.csv", kind=["a", "b"], base=[0.5, -1], id=[7, 8])

    run_cli(
        "predict", tmp_path / "model.h5", tmp_path / "new.csv", "--explain", "--keep", "id", "-o", tmp_path / "o.csv"
    )

    columns = pd.read_csv(tmp_path / "o.csv")
    assert list(columns) == ["id", "prediction", "std", "contribution_base", "contribution_base_", "contribution_kind"]
    assert_complete(columns.filter(like="contribution"), columns["prediction"])


def test_model_without_reference_is_exact_if_linear(fit, caplog):
    table, signal = make_table()
    table = table[["x", "unused"]].fillna(0) ** 2
    model = fit(table.assign(y=signal), {"layers": []}, data={"validation": 0, "scaling": "standard"})

    _, contributions = explain(replace(model, reference=None), table)

    np.testing.assert_allclose(contributions, explain(model, table)[1], atol=1e-5)
    assert "stores no summary of its training rows" in caplog.text


@pytest.mark.parametrize("has_backbone", [False, True], ids=["convolution", "backbone"])
def test_image_beside_other_columns_is_one_column(fit, tmp_path, has_backbone):
    table, signal = make_table(80)
    rng = np.random.default_rng(0)
    brightness = rng.random(len(table))
    table["photo"] = [str(tmp_path / f"{row}.png") for row in range(len(table))]
    for path, value in zip(table["photo"], brightness, strict=True):
        write_image(Path(path), value, rng)
    table.assign(y=signal + 8 * brightness).to_csv(tmp_path / "train.csv", index=False)
    layers = [{"type": "columns", "layers": HIDDEN_LAYERS}]
    settings = {"layers": [*CONV_LAYERS, *layers]}
    if has_backbone:
        settings = {"layers": layers, "backbone": write_backbone(tmp_path / "backbone"), "fine_tune": False}
    model = fit(str(tmp_path / "train.csv"), settings | {"output": "linear"}, data={"size": [8, 8]})
    rows = table[:8]

    columns, contributions = explain(model, rows)

    assert_complete(contributions, columns["prediction"])
    for name in ("photo", "x"):
        assert np.corrcoef(contributions[name], compute_marginal_effects(model, rows, table[:20], name))[0, 1] > 0.95


def test_image_without_columns_receives_whole_contribution(tmp_path):
    write_class_directories(tmp_path / "images", 8)
    config = {"data": {"train": str(tmp_path / "images")}, "model": {"layers": CONV_LAYERS}, "training": TRAINING}

    columns, contributions = explain(nntrain.fit(config, out=tmp_path / "run"), tmp_path / "images")

    assert list(contributions) == ["base", "image"]
    assert_complete(contributions, columns["probability_dark"])


def test_pixel_columns_have_own_contributions(fit):
    pixels = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 12))).add_prefix("p")
    settings = {"layers": [{"type": "conv", "filters": 2, "size": 1, "activation": "identity"}], "output": "linear"}
    model = fit(pixels.assign(y=pixels["p3"] - pixels["p8"]), settings, data={"shape": [2, 3, 2], "validation": 0})

    _, contributions = explain(model, pixels[:3])

    for name in pixels:
        expected = compute_marginal_effects(model, pixels[:3], pixels, name)
        np.testing.assert_allclose(contributions[name], expected, atol=1e-4)


def test_reference_keeps_the_means_if_only_a_sample_is_sorted(load_test_splits, monkeypatch):
    monkeypatch.setattr("nntrain.model.reference.MAX_SORTED_VALUES", 1)
    values = np.random.default_rng(0).lognormal(size=(3000, 3))
    splits = load_test_splits(["a,b,y", *(",".join(map(str, row)) for row in values)])

    reference = summarize_training_rows(splits.encoder, splits.train)["numeric"]

    np.testing.assert_allclose(reference.mean(0), values[:, :2].mean(0))
    np.testing.assert_allclose(np.median(reference, 0), 1, atol=0.2)
