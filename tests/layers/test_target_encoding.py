from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.dataset import ArrayDataset, InputSpec
from nntrain.errors import ConfigError
from nntrain.layers.target_encoding import COUNT_SCALE, PRIOR_ROWS
from nntrain.network.passes import Predictor
from tests.export.test_layers import compute_onnx_logits
from tests.networks import BINARY_TARGETS, initialize_network, make_dense_spec

INPUTS = InputSpec((1,), (40, 6), number_indices={"code": 0}, category_indices={"shop": 0, "region": 1})
EMBEDDING = {"type": "embedding", "bins": 0, "target_encoding": {"columns": ["shop", "region", "code"]}}
KEYS = [["shop"], ["region"], ["code"], ["shop", "region"], ["shop", "code"], ["region", "code"]]


def make_rows(seed, row_count=300):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(0, [9, 40, 6, 2], (row_count, 4)), columns=["code", "shop", "region", "y"])
    numeric, targets = (table[[name]].to_numpy(float) for name in ("code", "y"))
    codes = np.ascontiguousarray(table[["shop", "region"]], np.int32)
    return table, ArrayDataset(numeric, codes, targets, None, np.arange(row_count))


def build_encoding(train, layers=(EMBEDDING,)):
    net = initialize_network(list(layers), INPUTS, BINARY_TARGETS, np.float64, 0, train)
    return net, net.buffered_layers[0]


@pytest.mark.parametrize("seed", range(3))
def test_features_of_new_rows_match_grouped_statistics(seed):
    train_table, train = make_rows(seed)
    table, rows = make_rows(seed + 10)
    net, layer = build_encoding(train)
    outputs = Predictor(net, 1, lambda tile, inputs: layer.forward(tile, inputs)[0])(rows)
    train_table["y"] = (train_table["y"] - train_table["y"].mean()) / train_table["y"].std(ddof=0)
    expected = []
    for key in KEYS:
        sums = table.join(train_table.groupby(key)["y"].agg(["sum", "count"]), on=key).fillna(0)
        expected += [sums["sum"] / (sums["count"] + PRIOR_ROWS), COUNT_SCALE * np.log1p(sums["count"])]
    np.testing.assert_allclose(outputs[:, -len(expected) :], np.transpose(expected), atol=1e-6)


def test_training_features_of_a_row_do_not_change_with_its_target():
    _, train = make_rows(0)
    first, second = (np.flatnonzero(train.targets[:, 0] == label)[0] for label in (0, 1))
    codes = train.category_codes.copy()
    codes[second] = (codes[first] + 1) % INPUTS.cardinalities
    train = replace(train, category_codes=codes)
    swapped = train.targets.copy()
    swapped[[first, second]] = swapped[[second, first]]
    original, changed = (build_encoding(replace(train, targets=y))[1]._cross_fitted for y in (train.targets, swapped))
    np.testing.assert_allclose(original[first, :2], changed[first, :2], atol=1e-6)
    assert not np.allclose(original[:, :2], changed[:, :2])


def test_onnx_lookups_match_engine_for_seen_and_unseen_keys():
    net, _ = build_encoding(make_rows(0)[1], [EMBEDDING, make_dense_spec()])
    _, rows = make_rows(1)
    rows.category_codes[:20] = -1
    rows = replace(rows, numeric=rows.numeric + 5 * np.random.default_rng(0).normal(size=(300, 1)).round(1))
    np.testing.assert_allclose(compute_onnx_logits(net, rows), Predictor(net)(rows), atol=1e-9)


def test_pair_effect_is_learned_stored_and_explained(tmp_path):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(25, 25))
    first, second = rng.integers(25, size=(2, 6000))
    table = pd.DataFrame({"a": np.char.add("c", first.astype(str)), "b": second * 7.0, "y": effects[first, second]})
    table[:5000].to_csv(tmp_path / "train.csv", index=False)
    config = {
        "data": {"train": str(tmp_path / "train.csv"), "target": "y", "group_duplicates": False},
        "model": {"layers": [{"type": "embedding", "bins": 0, "target_encoding": {"columns": ["a", "b"]}}]},
        "training": {"epochs": 30},
    }
    nntrain.fit(config, out=tmp_path / "run")
    model = nntrain.load(tmp_path / "run")
    assert model.evaluate(table[5000:])["r2"] > 0.9
    explained = model.predict(table[5000:], explain=True)
    total = explained["contribution_base"] + explained["contribution_a"] + explained["contribution_b"]
    np.testing.assert_allclose(total, explained["prediction"], atol=1e-3)
    assert np.corrcoef(explained["contribution_a"], explained["contribution_b"])[0, 1] > 0.9


def test_refitted_model_predicts_as_its_stored_copy(tmp_path):
    table, _ = make_rows(0)
    table["y"] = table["y"] + table["shop"] % 5
    config = {
        "data": {"train": table, "target": "y", "task": "regression", "validation": 0.3},
        "model": {"layers": [EMBEDDING], "refit": True},
        "training": {"epochs": 3},
    }
    fitted = nntrain.fit(config, out=tmp_path / "run")
    stored = nntrain.load(tmp_path / "run")
    np.testing.assert_array_equal(fitted.predict(table)["prediction"], stored.predict(table)["prediction"])
    assert stored.metrics["train"]["rmse"] == pytest.approx(stored.evaluate(table)["rmse"])


def test_unknown_column_is_named():
    with pytest.raises(ConfigError, match="'city' is not a categorical or number input"):
        build_encoding(None, [EMBEDDING | {"target_encoding": {"columns": ["city"]}}])
