from pathlib import Path

import pytest

from tests.commands import run_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def run_fit(output_directory, *overrides):
    return run_cli("fit", "p.yaml", *overrides, "--out", output_directory, "--json").parse_json()


def test_comparison_lists_only_differing_settings_with_metrics():
    fit_metrics = [
        run_fit("a"),
        run_fit("b", "model.layers.0.units=3"),
        run_fit("c", "model.layers.1={type: dense, units: 2}"),
    ]
    comparison = run_cli("compare", "a", "b", "c", "--json").parse_json()
    assert comparison["differing"] == ["model.layers.0.units", "model.layers.1"]
    assert comparison["same_rows"]
    assert [run["settings"]["model.layers.0.units"] for run in comparison["runs"]] == [8, 3, 8]
    assert [run["test"] for run in comparison["runs"]] == [metrics["test"] for metrics in fit_metrics]
    table = [line.split() for line in run_cli("compare", "a", "b").out.splitlines()]
    assert table[:2] == [["a", "b"], ["model.layers.0.units", "8", "3"]]


def test_different_splits_cause_warning():
    run_fit("a")
    run_fit("b", "seed=1")
    run_fit("c", "data.validation=0.3")
    assert "validation and test metrics are on different rows" in run_cli("compare", "a", "b").err
    assert "runs' validation metrics are on different rows" in run_cli("compare", "a", "c").err


def test_model_file_can_be_compared_with_cross_validation():
    run_fit("a")
    Path("a/model.h5").rename("standalone.h5")
    assert run_cli("cv", "p.yaml", "--folds", 2, "--jobs", 1).exit_code == 0
    result = run_cli("compare", "standalone.h5", "runs/p-cv")
    assert result.exit_code == 0
    assert "cv accuracy" in result.out
    assert "±" in result.out


@pytest.mark.parametrize(
    ("runs", "exit_code", "message"),
    [(["a"], 2, "requires at least 2 runs"), (["a", "missing"], 3, "missing: no such run")],
)
def test_compare_requires_two_existing_runs(runs, exit_code, message):
    run_fit("a")
    result = run_cli("compare", *runs)
    assert result.exit_code == exit_code
    assert message in result.err
