from unittest.mock import Mock

import pytest

import nntrain
from nntrain.cli.app import COMMANDS
from tests.commands import assert_error, run_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def test_version_option_prints_version():
    assert run_cli("--version") == (0, f"nntrain {nntrain.__version__}\n", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_command_is_listed_and_has_help(name):
    assert f"\n  {name} " in run_cli("--help").out
    result = run_cli(name, "--help")
    assert result.exit_code == 0
    assert f"Usage: nntrain {name}" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fti"], "No such command 'fti'"),
        (["fit", "--fast"], "No such option: --fast"),
        (["fit", "p.yaml", "q.yaml"], "unexpected argument 'q.yaml' after CONFIG"),
    ],
)
def test_usage_error_exits_with_code_2(arguments, message):
    assert_error(run_cli(*arguments), 2, message)


def test_user_error_prints_no_traceback():
    result = run_cli("fit", "absent.yaml")
    assert_error(result, 2, "absent.yaml: cannot read the config")
    assert "Traceback" not in result.err


@pytest.mark.parametrize("exception_type", [TypeError, EOFError])
def test_unexpected_exception_prints_traceback(monkeypatch, exception_type):
    monkeypatch.setattr("nntrain.runs.fit.plan_fit", Mock(side_effect=exception_type))
    result = run_cli("fit", "p.yaml")
    assert_error(result, 70, "This is a bug in nntrain")
    assert "Traceback" in result.err
    assert exception_type.__name__ in result.err


def test_memory_error_exits_with_data_error_code(monkeypatch):
    monkeypatch.setattr("nntrain.runs.fit.plan_fit", Mock(side_effect=MemoryError))
    assert_error(run_cli("fit", "p.yaml"), 3, "error: out of memory")


def test_schema_command_prints_json_schema_of_config():
    schema = run_cli("schema").parse_json()
    assert schema["required"] == ["data"]
    assert schema["additionalProperties"] is False
    assert "description" in schema["$defs"]["DataSpec"]["properties"]["target"]
