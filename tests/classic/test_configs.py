"""Trains each config in configs/classic/ for a few epochs, with the commands in its header comment."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from nntrain.runs.history import read_history
from tests.classic.mnist_substitute import write_mnist_substitute
from tests.commands import ROOT, run_cli

CONFIG_DIRECTORY = Path("configs", "classic")
CONFIG_NAMES = sorted(path.name for path in (ROOT / CONFIG_DIRECTORY).glob("*.yaml"))
EPOCH_COUNT = 3


class HeaderCommands(NamedTuple):
    """The arguments in the comment `nntrain data ... && nntrain SUBCOMMAND CONFIG_PATH`."""

    data_arguments: list[str]
    subcommand: str
    config_path: str


def parse_header_commands(config_name):
    text = (ROOT / CONFIG_DIRECTORY / config_name).read_text("utf-8")
    match = re.search(r"^#   nntrain (data .+) && nntrain (\w+) (\S+)$", text, re.MULTILINE)
    assert match, f"{config_name} has no comment of the form `nntrain data ... && nntrain SUBCOMMAND CONFIG_PATH`"
    data_command, subcommand, config_path = match.groups()
    return HeaderCommands(data_command.split(), subcommand, config_path)


def list_config_names(*subcommands):
    return [name for name in CONFIG_NAMES if parse_header_commands(name).subcommand in subcommands]


@pytest.fixture(scope="module")
def mnist_substitute(tmp_path_factory):
    return write_mnist_substitute(tmp_path_factory.mktemp("mnist"), image_size=28)


@pytest.fixture
def config_arguments(config_name, working_directory, mnist_substitute):
    """The path of a copy of `config_name` whose dataset exists, and any overrides that replace the MNIST download."""
    commands = parse_header_commands(config_name)
    shutil.copytree(ROOT / CONFIG_DIRECTORY, CONFIG_DIRECTORY)
    if "mnist" in commands.data_arguments:
        return [commands.config_path, f"data.train={mnist_substitute}", "data.test=0.8"]
    result = run_cli(*commands.data_arguments)
    assert result.exit_code == 0, result.err
    return [commands.config_path]


def assert_training_loss_decreased(run_directory):
    losses = read_history(run_directory / "history.csv")["train_loss"]
    assert len(losses) == EPOCH_COUNT
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_header_command_refers_to_its_config_and_gallery_links_to_it(config_name):
    commands = parse_header_commands(config_name)
    assert commands.config_path == f"configs/classic/{config_name}"
    assert commands.subcommand in ("fit", "sweep", "gradcheck")
    assert f"(../{commands.config_path})" in (ROOT / "docs" / "gallery.md").read_text("utf-8")


@pytest.mark.parametrize("config_name", list_config_names("fit", "gradcheck"))
def test_fit_decreases_training_loss(config_arguments):
    metrics = run_cli("fit", *config_arguments, f"training.epochs={EPOCH_COUNT}", "--json").parse_json()
    assert_training_loss_decreased(Path(metrics["run"]))


@pytest.mark.parametrize("config_name", list_config_names("sweep"))
def test_best_sweep_trial_decreases_training_loss(config_arguments):
    overrides = ["sweep.trials=3", f"training.epochs={EPOCH_COUNT}"]
    summary = run_cli("sweep", *config_arguments, *overrides, "--jobs", 1, "--out", "sweep", "--json").parse_json()
    assert "failed" not in [trial["state"] for trial in summary["trials"]]
    assert_training_loss_decreased(Path("sweep", "best"))


@pytest.mark.parametrize("config_name", list_config_names("gradcheck"))
def test_gradcheck_error_is_within_tolerance(config_arguments):
    report = run_cli("gradcheck", *config_arguments, "--json").parse_json()
    assert 0 < report["worst_error"] < report["tolerance"]
