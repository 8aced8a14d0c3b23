import errno
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from nntrain.errors import DataError, WriteError
from nntrain.runs.run_directory import RunDirectory, find_model, get_default_directory


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_run(path, label="", keep_previous=False):
    """Create a run directory that holds only run.json, with a `label` that identifies the run."""
    directory = RunDirectory(Path(path))
    with directory.lock(keep_previous):
        directory.write_record({"versions": {"nntrain": "0"}, "label": label})
    return directory


def test_new_run_renames_previous_run_with_numeric_suffix():
    for label in "abc":
        create_run("runs/x", label)
    labels = {name: RunDirectory(Path("runs", name)).read_record()["label"] for name in os.listdir("runs")}
    assert labels == {"x": "c", "x.1": "a", "x.2": "b"}
    assert os.listdir("runs/x") == os.listdir("runs/x.1") == ["run.json"]


def test_lock_for_resume_keeps_run_and_removes_partial_files():
    create_run("x")
    Path("x/.model.h5.7.partial").touch()
    create_run("x", keep_previous=True)
    assert os.listdir() == ["x"]
    assert os.listdir("x") == ["run.json"]


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml", "run.json"])
def test_directory_with_unrelated_files_is_not_modified(name):
    Path("x").mkdir()
    Path("x", name).write_text("{}")
    with pytest.raises(WriteError, match="x: the path exists and is not a run"):
        create_run("x")
    assert os.listdir() == ["x"]
    assert os.listdir("x") == [name]


def test_lock_is_exclusive_until_released():
    with create_run("x").lock(keep_previous=False), pytest.raises(WriteError, match="locked by another run"):
        create_run("x")
    assert create_run("x", "after release").read_record()["label"] == "after release"


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_runs_are_created_on_file_system_without_flock(monkeypatch, caplog, error_number):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_number, os.strerror(error_number))))
    for label in "ab":
        create_run("x", label)
    assert [RunDirectory(Path(name)).read_record()["label"] for name in ("x.1", "x")] == ["a", "b"]
    assert os.listdir("x") == ["run.json"]
    assert caplog.text.count("does not support flock") == 2


@pytest.mark.parametrize("function_name", ["os.fsync", "os.fchmod"])
def test_file_is_replaced_on_file_system_without_optional_operation(monkeypatch, function_name):
    create_run("x")
    monkeypatch.setattr(function_name, Mock(side_effect=OSError(errno.EOPNOTSUPP, "")))
    assert create_run("x", "new", keep_previous=True).read_record()["label"] == "new"


@pytest.mark.parametrize("function_name", ["fcntl.flock", "os.fsync"])
def test_input_output_error_is_not_ignored(monkeypatch, function_name):
    monkeypatch.setattr(function_name, Mock(side_effect=OSError(errno.EIO, "")))
    with pytest.raises(WriteError, match="Input/output error"):
        create_run("x")


def test_default_directory_of_config_yaml_is_named_after_parent_directory():
    assert get_default_directory(Path("studies/tides/config.yaml")) == Path("runs/tides")


def test_find_model_resolves_config_run_directory_and_model_file():
    with pytest.raises(DataError, match="there is no run in runs/x"):
        find_model(Path("configs/x.yaml"))
    directory = create_run("runs/x")
    with pytest.raises(DataError, match="contains no model yet"):
        find_model(directory.path)
    directory.model.touch()
    for run in (Path("configs/x.yaml"), directory.path, directory.model, directory.config):
        assert find_model(run) == directory.model
