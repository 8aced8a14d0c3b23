import shutil

import pytest

from tests.commands import PENGUINS, run_cli, write_linear_data


@pytest.fixture
def penguin_metrics(working_directory):
    """The metrics of a classifier that was trained on birds.csv, into runs/p."""
    shutil.copy(PENGUINS, "birds.csv")
    return run_cli("fit", "p.yaml", "data.train=birds.csv", "--json").parse_json()


@pytest.fixture
def linear_run(working_directory):
    """The run directory of a linear regression that was trained on line.csv."""
    write_linear_data()
    overrides = ["model.layers=[]", "optimizer.learning_rate=0.1", "training.epochs=30"]
    return run_cli("fit", "data.train=line.csv", "data.target=y", *overrides, "--json").parse_json()["run"]
