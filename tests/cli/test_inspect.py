"""`nntrain inspect`: its text and JSON output, its array files, and its limits."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import nntrain
from nntrain.inspection import feature_importance, loss_surface
from nntrain.model.model import Model
from tests.commands import PENGUINS, run_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")

TANH_LAYERS = [{"type": "dense", "units": 5, "activation": "tanh"}]


def make_table(row_count=80):
    rng = np.random.default_rng(0)
    meters = rng.normal(5000, 1000, row_count)
    grams = rng.normal(0, 0.01, row_count)
    kinds = rng.choice(["a", "b"], row_count)
    y = 20 + 0.001 * meters - 300 * grams + 0.5 * (kinds == "b")
    return {
        "meters": meters,
        "grams": grams,
        "kind": kinds,
        "y": y + rng.normal(0, 0.01, row_count),
        "size": np.where(y > np.median(y), "big", "small"),
    }


def fit_table(layers, overrides=()):
    write_csv("table.csv", **make_table())
    config = {
        "data": {"train": "table.csv", "target": "y", "inputs": ["meters", "grams", "kind"]},
        "model": {"layers": layers},
        "training": {"epochs": 40, "dtype": "float64"},
    }
    return nntrain.fit(config, dict(overrides), out="run")


def test_converged_linear_model_has_exact_slopes_and_hessian():
    fit_table([], {"optimizer": "lbfgs", "data.validation": 0, "regularizer.weight_decay": 1e-4})
    output = run_cli("inspect", "run", "--hessian", "h.npy", "--gauss-newton", "g.npy", "--json").parse_json()
    grams, meters, kind = output["inputs"]["ranking"]
    assert (grams["slope"], meters["slope"]) == pytest.approx((-300, 0.001), rel=0.01)
    assert kind["slope"] is None
    table = make_table()
    assert grams["effect"] == pytest.approx(300 * table["grams"].std(), rel=0.02)
    assert kind["effect"] == pytest.approx(0.5 * (table["kind"] == "b").std(), rel=0.02)
    assert output["gradient"]["norm"] < 1e-8
    assert output["curvature"]["point"] == "minimum"
    assert output["weights"] == [
        {"name": "output.weight", "shape": [1, 4], "start": 0},
        {"name": "output.bias", "shape": [1], "start": 4},
    ]
    hessian = np.load("h.npy")
    assert hessian[0, 0] == pytest.approx(1 + 1e-4)
    assert np.load("g.npy") == pytest.approx(hessian, abs=1e-8)
    assert output["curvature"]["largest_learning_rate"] == pytest.approx(2 / np.linalg.eigvalsh(hessian)[-1])


@pytest.mark.parametrize(
    ("overrides", "column"),
    [
        ({"data.scaling": "robust", "data.target_transform": "log"}, "prediction"),
        ({"model.output": "mixture"}, "prediction"),
        ({"data.target": "size", "model.ensemble": 2, "model.calibrate": True}, "probability_small"),
    ],
)
def test_jacobian_matches_finite_differences_in_original_units(overrides, column):
    model = fit_table(TANH_LAYERS, overrides)
    table = make_table()
    axes = run_cli("inspect", "run", "table.csv", "--jacobian", "j.npy", "--json").parse_json()["jacobian"]
    assert axes["inputs"] == ["meters", "grams", "kind=a", "kind=b"]
    for index, (name, step) in enumerate({"meters": 1e-2, "grams": 1e-7}.items()):
        above = model.predict(table | {name: table[name] + step})[column]
        below = model.predict(table | {name: table[name] - step})[column]
        expected = (above - below) / (2 * step)
        assert np.load("j.npy")[:, -1, index] == pytest.approx(expected, abs=1e-6 * np.abs(expected).max())


def test_image_jacobian_is_with_respect_to_unscaled_pixels():
    pixels = np.random.default_rng(0).uniform(0, 200, (30, 5, 6, 2))
    np.savez("images.npz", inputs=pixels, targets=np.arange(30) % 3)
    config = {
        "data": {"train": "images.npz"},
        "model": {"layers": [{"type": "conv", "filters": 2, "size": 3}]},
        "training": {"epochs": 2, "dtype": "float64"},
    }
    model = nntrain.fit(config, out="run")
    assert "pixel" in run_cli("inspect", "run", "images.npz", "--jacobian", "j.npy").out
    step = np.random.default_rng(1).normal(0, 1e-5, pixels.shape)
    expected = model.predict(pixels + step)["probability_1"] - model.predict(pixels - step)["probability_1"]
    assert (np.load("j.npy")[:, 1] * 2 * step.reshape(30, -1)).sum(1) == pytest.approx(expected, abs=1e-13)


def test_text_output_fits_80_columns_and_json_counts_dead_units():
    run_cli("fit", "p.yaml")
    model = nntrain.load("p.yaml")
    network = model.primary_member.network
    network.load_state_dict(network.state_dict() | {"layers.0.bias": np.where(np.arange(8) < 3, -99, 1)})
    model.save("runs/p/model.h5")
    text = run_cli("inspect", "p.yaml").out
    assert max(map(len, text.splitlines())) < 80
    assert "stable here for learning rates up to" in " ".join(text.split())
    assert run_cli("inspect", "p.yaml", "--json").parse_json()["units"]["layers"][0]["dead"] == 3


def test_layers_and_hessian_describe_the_member_with_the_largest_weight():
    linear_member = fit_table([]).primary_member
    tanh_model = fit_table(TANH_LAYERS)
    members = [linear_member, replace(tanh_model.primary_member, weight=3.0)]
    Model(tanh_model.encoder, tanh_model.spec, members).save("ensemble.h5")
    output = run_cli("inspect", "ensemble.h5", "table.csv", "--hessian", "h.npy", "--json").parse_json()
    assert output["members"] == 2
    assert [layer["name"] for layer in output["layers"]] == ["layers.0", "output"]
    assert np.load("h.npy").shape == (tanh_model.parameter_count, tanh_model.parameter_count)


def test_data_without_targets_gives_a_jacobian_but_no_curvature():
    fit_table(TANH_LAYERS)
    write_csv("new.csv", meters=[4000, ""], grams=[0.01, 0.02], kind=["a", "unseen"])
    output = run_cli("inspect", "run", "new.csv", "--jacobian", "j.npy", "--json").parse_json()
    assert output["curvature"] is None
    assert output["inputs"]["rows"] == 2
    assert np.load("j.npy").shape == (2, 1, 4)
    result = run_cli("inspect", "run", "new.csv", "--hessian", "h.npy")
    assert result.exit_code == 2
    assert "--hessian requires rows with targets" in result.err


def test_model_file_without_run_directory_requires_a_data_file_for_curvature():
    fit_table(TANH_LAYERS)
    shutil.copy("run/model.h5", "copy.h5")
    assert run_cli("inspect", "copy.h5", "--json").parse_json()["rows"] == 0
    assert run_cli("inspect", "copy.h5", "table.csv", "--json").parse_json()["curvature"]["rows"] == 80


def test_jacobian_includes_rows_with_a_missing_target():
    run_cli("fit", "p.yaml", "data.target=bill_depth_mm")
    output = run_cli("inspect", "p.yaml", PENGUINS, "--jacobian", "j.npy", "--json").parse_json()
    assert len(np.load("j.npy")) == 344
    assert output["gradient"]["rows"] == 342


def test_rows_are_subsampled_above_the_cost_limits_and_the_sample_size_is_reported(monkeypatch):
    run_cli("fit", "p.yaml")
    monkeypatch.setattr(loss_surface, "MAX_SPECTRUM_MAC_COUNT", 30 * 64 * 8 * 1000)
    monkeypatch.setattr(loss_surface, "estimate_forward_mac_count", lambda network: 1000)
    monkeypatch.setattr(feature_importance, "MAX_ROWS", 50)
    text = " ".join(run_cli("inspect", "p.yaml", PENGUINS).out.split())
    assert "products, on 64 of the 344 rows" in text
    assert "On 50 of the 344 rows" in text


def test_curvature_is_omitted_if_its_minimum_cost_exceeds_the_limit(monkeypatch):
    run_cli("fit", "p.yaml")
    monkeypatch.setattr(loss_surface, "MAX_SPECTRUM_MAC_COUNT", 1)
    result = run_cli("inspect", "p.yaml")
    assert "gradient norm" in result.out
    assert "eigenvalue" not in result.out
    assert "The curvature is omitted" in result.err


def test_expensive_permutations_are_replaced_by_derivatives(monkeypatch):
    run_cli("fit", "p.yaml", "model.layers=[{type: embedding}]")
    monkeypatch.setattr(feature_importance, "MAX_ROW_MAC_COUNT", 1)
    monkeypatch.delattr(feature_importance, "_compute_permutation_variances")
    ranking = run_cli("inspect", "p.yaml", "--json").parse_json()["inputs"]["ranking"]
    assert sum(entry["share"] for entry in ranking) == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["unread.csv", "--hessian", "h.npy"], 2, "the limit is 5,000"),
        (["--jacobian", "p.yaml"], 2, "--jacobian p.yaml: the file exists and is not a .npy file"),
        (["--hessian", "h.npy", "--jacobian", "h.npy"], 2, "--jacobian: h.npy is also the path of --hessian"),
        (["--jacobian", "no/such/directory.npy"], 5, "no/such/directory.npy"),
    ],
)
def test_invalid_array_request_is_rejected_without_writing(tmp_path, arguments, exit_code, message):
    run_cli("fit", "p.yaml", "model.layers.0.units=500", "training.epochs=1")
    result = run_cli("inspect", "p.yaml", *arguments)
    assert result.exit_code == exit_code
    assert message in result.err
    assert not list(tmp_path.glob("*.npy"))


@pytest.mark.parametrize(("optimizer", "has_penalty"), [("adam", True), ("adamw", False)])
def test_objective_excludes_decoupled_weight_decay(optimizer, has_penalty):
    run_cli("fit", "p.yaml", f"optimizer={optimizer}", "regularizer.weight_decay=0.1")
    assert (run_cli("inspect", "p.yaml", "--json").parse_json()["gradient"]["penalty"] > 0) == has_penalty
