import shutil
from pathlib import Path

import pytest

from tests.commands import PENGUINS, assert_error, run_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def test_init_prints_absolute_path_and_writes_relative_path(working_directory):
    shutil.copy(PENGUINS, "birds #1.csv")
    assert str(working_directory / "birds #1.csv") in run_cli("init", "birds #1.csv", "--target", "species").out
    assert run_cli("init", "birds #1.csv", "--target", "species", "-o", "study/c.yaml").exit_code == 0
    assert "'../birds #1.csv'" in Path("study/c.yaml").read_text()
    assert run_cli("fit", "study/c.yaml", "training.epochs=1").exit_code == 0


def test_init_does_not_overwrite_existing_file():
    original_text = Path("p.yaml").read_text()
    assert_error(run_cli("init", PENGUINS, "--target", "sex", "-o", "p.yaml"), 5, "p.yaml: the path already exists")
    assert Path("p.yaml").read_text() == original_text


def test_init_rejects_standard_input():
    assert_error(run_cli("init", "-", "--target", "y"), 2, "init cannot read standard input")


def test_generated_config_is_valid_when_uncommented():
    config_text = run_cli("init", PENGUINS, "--target", "year").out
    assert "# ambiguous" in config_text
    data_block, commented_blocks = config_text.split("# model:")
    data_block = data_block.replace("# validation", "validation")
    Path("c.yaml").write_text(data_block + "model:" + commented_blocks.replace("\n# ", "\n"))
    assert run_cli("fit", "c.yaml", "--dry-run", "--json").parse_json()["config"]["training"]["epochs"] == 200
