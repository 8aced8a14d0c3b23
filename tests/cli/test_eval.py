import json
from pathlib import Path

import pytest

from nntrain.cli.scores import format_confusion_matrix
from tests.commands import PENGUINS, assert_error, run_cli, write_csv, write_linear_data

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("run", ["p.yaml", "runs/p", "runs/p/model.h5", "runs/p/config.yaml"])
def test_eval_defaults_to_test_split(penguin_metrics, run):
    result = run_cli("eval", run, "--json")
    assert result.parse_json() == penguin_metrics["test"]
    assert "Evaluated the test rows" in result.err


def test_eval_falls_back_to_validation_split():
    metrics = run_cli("fit", "p.yaml", "data.test=0", "--json").parse_json()
    result = run_cli("eval", "p.yaml", "--json")
    assert result.parse_json() == metrics["validation"]
    assert "Evaluated the validation rows" in result.err


def test_eval_requires_data_when_run_has_no_held_out_split():
    run_cli("fit", "p.yaml", "data.test=0", "data.validation=0")
    assert_error(run_cli("eval", "p.yaml"), 2, "has no test or validation split; pass a data file")


def test_eval_ignores_edits_to_run_config(penguin_metrics):
    config_path = Path("runs/p/config.yaml")
    assert "seed: 0" in config_path.read_text()
    config_path.write_text(config_path.read_text().replace("seed: 0", "seed: 1"))
    assert run_cli("eval", "runs/p", "--json").parse_json() == penguin_metrics["test"]


def test_eval_rejects_modified_training_file(penguin_metrics):
    Path("birds.csv").write_text("".join(PENGUINS.read_text().splitlines(keepends=True)[:-1]))
    assert_error(run_cli("eval", "runs/p"), 3, "has changed")


def test_eval_on_separate_test_file_does_not_read_training_file():
    write_linear_data()
    write_linear_data("test.csv", row_count=30)
    run_cli("fit", "data={train: line.csv, target: y, test: test.csv}", "training.epochs=1")
    Path("line.csv").unlink()
    assert run_cli("eval", "runs/line", "--json").parse_json()["rows"] == 30


def test_satisfied_requirement_exits_with_zero(penguin_metrics):
    result = run_cli("eval", "p.yaml", "--require", "accuracy>=0.5")
    assert result.exit_code == 0
    assert "Requirement not met" not in result.err


@pytest.mark.parametrize(
    ("conditions", "exit_code", "message"),
    [
        (["accuracy>=0.5", "--require", "log_loss < 1e-9"], 1, "Requirement not met: log_loss < 1e-09; log_loss is 0."),
        (["accuracy>=0.5", "rows<10"], 1, "Requirement not met: rows < 10; rows is 69"),
        (["acuracy>=0.5"], 2, "unknown metric 'acuracy'; did you mean accuracy?"),
        (["confusion>0"], 2, "unknown metric 'confusion'"),
        (["accuracy"], 2, "--require 'accuracy': invalid condition"),
    ],
)
def test_failed_or_invalid_requirement_sets_exit_code(penguin_metrics, conditions, exit_code, message):
    assert_error(run_cli("eval", "p.yaml", "--require", *conditions), exit_code, message)


def test_undefined_metric_is_null_and_fails_requirement(linear_run):
    write_csv("constant.csv", x=[0.1, 0.2], y=[1.5, 1.5])
    result = run_cli("eval", linear_run, "constant.csv", "--json", "--require", "r2<=1")
    assert_error(result, 1, "Requirement not met: r2 <= 1; r2 is undefined")
    assert json.loads(result.out)["r2"] is None


def test_confusion_matrix_of_many_classes_lists_only_misclassifications():
    labels = list("abcdefghijklm")
    confusion = [[5 if true == predicted else 0 for predicted in labels] for true in labels]
    assert format_confusion_matrix(confusion, labels) == "No misclassified rows."
    confusion[2][0] = 3
    lines = format_confusion_matrix(confusion, labels).splitlines()
    assert [line.split() for line in lines] == [["true", "predicted", "rows"], ["c", "a", "3"]]
