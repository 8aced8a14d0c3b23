"""Older files load with every key of the current format."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.io.archive import load_archive
from nntrain.io.migration import migrate_settings
from nntrain.stored_format import FORMAT_VERSION, CheckpointState, MemberState, ModelState, TrialState
from tests.commands import run_cli

FIXTURES = Path(__file__).parents[1] / "fixtures"


def find_archives(kind):
    paths = sorted(FIXTURES.glob("format_*/**/*.h5"))
    return [path for path in paths if path.read_bytes().startswith(f"nntrain {kind}\n".encode())]


@pytest.mark.parametrize(("kind", "state_type"), [("model", ModelState), ("checkpoint", CheckpointState)])
def test_every_fixture_has_exactly_the_declared_keys(kind, state_type):
    key_sets = {frozenset(load_archive(path, kind)) - state_type.__optional_keys__ for path in find_archives(kind)}
    assert key_sets == {state_type.__required_keys__}


def test_every_stored_trial_has_exactly_the_declared_keys():
    key_sets = {frozenset(trial) for path in find_archives("sweep") for trial in load_archive(path, "sweep")["trials"]}
    assert key_sets == {TrialState.__required_keys__}


def test_format_1_members_get_equal_weights_and_the_architecture_of_the_model():
    state = load_archive(FIXTURES / "format_1" / "ensemble" / "model.h5", "model")
    architecture = {key: state["architecture"][key] for key in ("layers", "output", "robust_noise")}
    assert [(member["weight"], member["architecture"]) for member in state["members"]] == [(1.0, architecture)] * 2
    assert set(state["members"][0]) == MemberState.__required_keys__


def test_format_1_pickle_predicts_like_its_model_file():
    unpickled = pickle.loads((FIXTURES / "format_1_ensemble.pickle").read_bytes())
    rows = FIXTURES / "format_1" / "rows.csv"
    np.testing.assert_equal(unpickled.predict(rows), nntrain.load(FIXTURES / "format_1" / "ensemble").predict(rows))


def test_format_1_model_keeps_its_rules_for_rows_merged_cells_and_noise():
    model = nntrain.load(FIXTURES / "format_1" / "numbers")
    options = model.encoder.schema.read_options
    assert (options.skip_rows, options.fill_merged_cells) == ("minimal", False)
    assert not model.head.robust_noise


def test_eval_labels_the_extrapolated_metrics_of_a_stored_model(tmp_path):
    model = nntrain.load(FIXTURES / "format_1" / "ensemble")
    model.has_estimated_metrics = True
    model.save(tmp_path / "model.h5")
    result = run_cli("eval", tmp_path / "model.h5", "--json")
    assert result.parse_json()["log_loss"] == model.validation_metrics["log_loss"]
    assert "were extrapolated" in result.err


@pytest.mark.parametrize(
    ("data", "expected_split"), [({}, "random"), ({"group": "g"}, "group"), ({"time": "t", "group": None}, "time")]
)
def test_format_1_settings_disable_split_detection(data, expected_split):
    settings = {"data": data, "model": {"layers": []}}
    migrated = migrate_settings(settings, 1)
    assert migrated["data"]["split"] == expected_split
    assert migrated["data"]["group_duplicates"] is False
    assert migrated["model"].get("refit") is (False if expected_split == "time" else None)
    assert migrate_settings(settings, FORMAT_VERSION) == settings
