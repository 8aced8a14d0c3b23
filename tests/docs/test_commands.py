"""Run the examples in the README, the tutorials and docs/shell.md, in document order."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import PENGUINS, ROOT, run_cli
from tests.manual import read_code_blocks
from tests.telco import write_telco_table

NETWORK_COMMAND_PATTERN = re.compile(r"^(pip install|curl|nntrain data mnist) ", re.MULTILINE)
FILE_NAME_COMMENT_PATTERN = re.compile(r"# (\S+\.yaml)\n")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A temporary working directory that contains data/penguins.csv, like the root of a clone."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    shutil.copy(PENGUINS, "data")


def run_shell_blocks(page_path):
    """Run the shell blocks of `page_path` as one bash script, except for blocks that need the network.

    Each YAML block whose first line is a comment with a file name is first saved under that name.
    """
    shell_sources = []
    for language, source in read_code_blocks(ROOT / page_path):
        if language == "yaml" and (file_name_match := FILE_NAME_COMMENT_PATTERN.match(source)):
            Path(file_name_match[1]).write_text(source)
        elif language == "sh" and not NETWORK_COMMAND_PATTERN.search(source):
            shell_sources.append(source)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(Path.cwd()),  # --install-completion writes to the home directory
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }
    command = ["bash", "-euxo", "pipefail", "-c", "".join(shell_sources)]
    process = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def run_python_block(page_path):
    """Execute the only Python block of `page_path`."""
    sources = [block.source for block in read_code_blocks(ROOT / page_path) if block.language == "python"]
    assert len(sources) == 1
    exec(sources[0], {})


def read_metrics(run_name):
    return json.loads(Path("runs", run_name, "metrics.json").read_text())


def read_predictions():
    with open("predictions.csv", newline="") as file:
        return [row["prediction"] for row in csv.DictReader(file)]


def test_readme_commands_write_model_predictions_and_report():
    assert "warning" not in run_shell_blocks("README.md").stderr
    assert read_metrics("penguins")["validation"]["accuracy"] > 0.95
    assert len(read_predictions()) == 344
    assert Path("runs/penguins/report.html").is_file()


def test_table_tutorial_reproduces_documented_metrics():
    process = run_shell_blocks("docs/tutorial-table.md")
    assert "warning" not in process.stderr
    assert "address,prediction,std,q0.05,q0.95\n1 Mill Lane," in process.stdout
    default_metrics = read_metrics("houses")["validation"]
    assert default_metrics["rmse"] < 30
    assert read_metrics("houses-cv")["mean"]["rmse"] == pytest.approx(41, abs=2)
    assert read_metrics("mixture")["validation"]["nll"] < default_metrics["nll"]


def test_image_tutorial_augmentation_reduces_validation_loss():
    assert "warning" not in run_shell_blocks("docs/tutorial-images.md").stderr
    assert read_metrics("augmented")["validation"]["loss"] < read_metrics("shapes")["validation"]["loss"]
    predictions = read_predictions()
    assert predictions.count("disc") > 0.9 * len(predictions)


def test_monitoring_tutorial_deploys_retrained_model_and_rejects_faulty_export():
    write_telco_table("Telco-Customer-Churn.csv", row_count=574)
    process = run_shell_blocks("docs/tutorial-monitoring.md")
    assert "Deployed runs/03\n" in process.stdout
    assert process.stdout.endswith("Rejected with exit code 1\n")
    assert "Requirement not met: max_psi < 0.25" in process.stderr
    assert Path("production.h5").read_bytes() == Path("runs/03/model.h5").read_bytes()
    assert Path("previous.h5").read_bytes() == Path("runs/churn/model.h5").read_bytes()
    assert read_metrics("03")["train"]["rows"] == 492
    assert "contribution_Contract" in Path("offers.csv").read_text()
    assert not Path("runs/faulty").exists()


@pytest.mark.skipif(not shutil.which("jq"), reason="the shell examples require jq")
def test_shell_examples_finish_runs_and_install_completion():
    run_shell_blocks("docs/shell.md")
    assert Path("approved.h5").is_file()
    for run_name in ("job", "seed-1", "seed-3"):
        assert json.loads(Path("runs", run_name, "run.json").read_text())["status"] == "finished"
    assert "nntrain" in Path(".bashrc").read_text()


def test_estimator_example_saves_a_model_for_the_commands():
    run_python_block("docs/estimators.md")
    assert run_cli("eval", "penguins.h5", "data/penguins.csv", "--json").parse_json()["r2"] > 0.8


def test_python_examples_train_read_and_run_exported_model(capsys):
    shutil.copytree(ROOT / "configs", "configs")
    run_python_block("docs/commands.md")  # trains runs/penguins, which the other examples read
    run_python_block("docs/format.md")
    run_python_block("docs/explanations.md")
    result = run_cli("export", "runs/penguins", "-o", "penguins.onnx")
    assert result.exit_code == 0, result.err
    run_python_block("docs/export.md")
    assert capsys.readouterr().out.endswith("['Gentoo']\n")
