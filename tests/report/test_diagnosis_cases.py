"""The diagnosis of synthetic fits, and the commands that it recommends."""

from pathlib import Path

import pytest

from tests.commands import run_cli
from tests.report.diagnosis_cases import (
    CASES,
    FEW_ROWS_NONLINEAR,
    LARGE_NETWORK,
    LINEAR_MODEL,
    NOISE_STD,
    TASKS,
    Problem,
    fit_and_diagnose,
    run_recommended_command,
    write_problem,
)

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_diagnosis_is_correct_and_recommendation_lowers_validation_error(case, task):
    diagnosis, stderr = fit_and_diagnose(write_problem(task, case.problem), *case.overrides)
    assert diagnosis["verdict"] == case.expected_verdict
    assert f"Diagnosis: {diagnosis['headline']}" in stderr
    if case.expected_verdict in ("bias", "variance"):
        assert run_recommended_command(stderr)["errors"]["validation"] < diagnosis["errors"]["validation"]
    if case.expected_verdict == "neither":
        assert not diagnosis["advice"]


@pytest.mark.parametrize(
    "overrides",
    [["model.ensemble=2"], ["optimizer=lbfgs", LARGE_NETWORK], [LARGE_NETWORK, "early_stopping=null"], [LINEAR_MODEL]],
)
def test_recommended_overrides_pass_a_dry_run(overrides):
    diagnosis, _ = fit_and_diagnose(write_problem("regression", FEW_ROWS_NONLINEAR), "training.epochs=20", *overrides)
    recommendations = [recommendation for recommendation in diagnosis["advice"] if recommendation["command"]]
    assert recommendations
    for recommendation in recommendations:
        result = run_cli("fit", "runs/a run/config.yaml", *recommendation["words"], "--dry-run")
        assert result.exit_code == 0, result.err


def test_diagnosis_is_independent_of_test_split():
    best_error = write_problem("regression", Problem(200))
    without_test_split, _ = fit_and_diagnose(best_error, LINEAR_MODEL)
    with_test_split, _ = fit_and_diagnose(best_error, LINEAR_MODEL, "data.test=train.csv")
    assert with_test_split == without_test_split


def test_best_error_as_percentage_is_rejected_before_training():
    write_problem("classification", Problem(100))
    result = run_cli("fit", "config.yaml", "diagnosis.best_error=5")
    assert result.exit_code == 2
    assert "0.05 for 5%" in result.err
    assert not Path("runs").exists()


def test_best_error_can_be_set_on_resume():
    best_error = write_problem("regression", Problem(200))
    fit_and_diagnose(LINEAR_MODEL)
    diagnosis, _ = fit_and_diagnose(LINEAR_MODEL, best_error, "--resume")
    assert diagnosis["errors"]["best"] == NOISE_STD
