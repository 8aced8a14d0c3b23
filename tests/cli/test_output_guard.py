"""No command replaces a file that it or its run has read."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.commands import assert_error, run_cli, write_csv, write_linear_data

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def fitted_run():
    """Train `run` on three data files, and write new.csv for prediction."""
    for slope, name in enumerate(("train.csv", "validation.csv", "test.csv"), 1):
        write_linear_data(name, 30, slope)
    splits = "train: train.csv, validation: validation.csv, test: test.csv"
    Path("line.yaml").write_text(f"data: {{{splits}, target: y}}\nmodel: {{layers: []}}")
    assert run_cli("fit", "line.yaml", "--out", "run").exit_code == 0
    write_csv("new.csv", x=[1])


def assert_not_replaced(path, *arguments, exit_code=2):
    contents = Path(path).read_bytes()
    assert_error(run_cli(*arguments), exit_code, "pass ")
    assert Path(path).read_bytes() == contents


def test_predict_replaces_no_input_under_any_name(fitted_run):
    for name in ("train.csv", "validation.csv", "test.csv", "new.csv", "line.yaml", "run/run.json", "run/model.h5"):
        os.symlink(name, "symbolic.csv")
        for output in (name, Path(name).absolute(), f"missing/../{name}", "symbolic.csv"):
            assert_not_replaced(name, "predict", "run/model.h5", "new.csv", "-o", output)
        os.remove("symbolic.csv")
    os.link("test.csv", "hard.csv")
    assert_not_replaced("hard.csv", "predict", "run", "new.csv", "-o", "hard.csv")


def test_moved_training_file_is_recognized_by_its_hash():
    Path("train.txt").write_text("".join(f"{x} {x / 7}\n" for x in np.sin(np.arange(30))))
    assert run_cli("fit", "data={train: train.txt, target: column_2}", "model.layers=[]", "--out", "run").exit_code == 0
    shutil.move("run", "moved")
    shutil.move("train.txt", "moved.txt")
    Path("new.txt").write_text("0.5\n")
    assert_not_replaced("moved.txt", "predict", "moved", "new.txt", "-o", "moved.txt")


def test_model_without_a_run_recognizes_training_data_by_its_header(fitted_run):
    shutil.copy("run/model.h5", "standalone.h5")
    assert_not_replaced("train.csv", "predict", "standalone.h5", "new.csv", "-o", "train.csv")


def test_predict_replaces_earlier_predictions_and_unrelated_text(fitted_run):
    Path("out.csv").write_text("id,y\n1,0\n")
    for _ in range(2):
        assert run_cli("predict", "run", "test.csv", "--keep", "x", "y", "-o", "out.csv").exit_code == 0
    assert Path("out.csv").read_text().startswith("x,y,prediction")


def test_predict_replaces_no_file_of_an_input_directory(fitted_run):
    Image.new("L", (4, 4), 255).save("image.pgm")
    Path("part-0").write_bytes(b"PAR1\x15\0")
    for name in ("image.pgm", "part-0"):
        assert_not_replaced(name, "predict", "run", "new.csv", "-o", name)


def test_other_commands_replace_no_input(fitted_run):
    np.save("new.npy", np.ones((2, 1)))
    assert_not_replaced("new.npy", "inspect", "run", "new.npy", "--jacobian", "new.npy")
    for link in ("link.npy", "link.html"):
        os.symlink(Path("line.yaml").absolute(), link)
    assert_not_replaced("line.yaml", "inspect", "run", "--hessian", "link.npy")
    assert_not_replaced("line.yaml", "report", "run", "-o", "link.html", exit_code=5)
    output = "missing/../train.csv"
    for arguments in (["export", "run"], ["init", "train.csv", "--target", "y"], ["data", "sine"]):
        assert_not_replaced("train.csv", *arguments, "-o", output, exit_code=5)
    shutil.copy("line.yaml", "config.yaml")
    assert_not_replaced("config.yaml", "fit", "--out", "missing/..", exit_code=5)
