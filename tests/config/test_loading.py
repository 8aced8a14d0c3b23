from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nntrain.config.config import Config
from nntrain.config.loading import load_document
from nntrain.config.yaml_io import dump_inline
from nntrain.errors import ConfigError
from tests.commands import CONFIG, run_cli

pytestmark = pytest.mark.usefixtures("working_directory")
DETERMINISTIC = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)


def load_config(appended_text="", *overrides):
    Path("c.yaml").write_text(CONFIG + appended_text)
    return load_document("c.yaml", overrides).validate(Config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "optimizer:\n  learning_rte: 0.1",
            "c.yaml:11: optimizer.learning_rte: unknown key; did you mean learning_rate?",
        ),
        ("optimiser: {}", "c.yaml:10: optimiser: unknown key; did you mean optimizer?"),
        ("  learning_rate: 1", "c.yaml:10: training.learning_rate: unknown key; did you mean optimizer.learning_rate?"),
        ("  seed: 1", "did you mean seed, at the top level?"),
        ("  epochs: 3", "c.yaml:10: training.epochs: duplicate key, first defined on line 9"),
        ("optimizer: {type: adan}", "c.yaml:10: optimizer.type: 'adan' is not a valid choice; did you mean adam?"),
        ("optimizer:\n  type: momentum\n  momentum: 2", "c.yaml:12: optimizer.momentum: should be less than 1, not 2"),
        ("optimizer: {type: sgd, beta1: 0.9}", "optimizer.beta1: unknown key; the valid keys are: type, learning_rate"),
        ("optimizer: {learning_rate: .nan}", "optimizer.learning_rate: should be a finite number"),
        ("optimizer: {learning_rate: true}", "optimizer.learning_rate: should be a number, not true"),
        ("optimizer:\n  learning_rate: 0,01", "with a decimal point"),
        ("optimizer: {learning_rate: 0,01}", "write numbers with a decimal point"),
        ("optimizer: {type:adam}", "space after the colon"),
        ("\xa0\xa0batch_size: 8", "non-printable character"),
        ("optimizer.type: sgd", "dotted keys are valid only in overrides"),
        ("  batch_size: half", "c.yaml:10: training.batch_size: should be an integer or full, not 'half'"),
        ("  batch_size: 0", "training.batch_size: should be greater than or equal to 1, not 0"),
        ("seed: 1.5", "c.yaml:10: seed: should be an integer, not 1.5"),
    ],
)
def test_config_error_reports_location_cause_and_hint(text, message):
    with pytest.raises(ConfigError) as exc_info:
        load_config(text)
    assert message in str(exc_info.value)


def test_located_error_keeps_hint_separate_from_cause():
    with pytest.raises(ConfigError) as exc_info:
        load_config("optimiser: {}")
    assert exc_info.value.format_cause() == "c.yaml:10: optimiser: unknown key"
    assert exc_info.value.hint == "did you mean optimizer?"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers.0.unit=3", "override: model.layers.0.unit: unknown key; did you mean units?"),
        ("model.layers.1={type: dense}", "override: model.layers.1.units: this setting is required"),
        ("model.layers.1={units: 3}", "model.layers.1: the key `type` is required; set it to one of: dense"),
        ("model.layers=[64]", "model.layers.0: should be a mapping"),
        ("model.layers.5.units=3", "'5' is not a valid index into model.layers, a list of length 1"),
        ("training.epochs.max=3", "training.epochs is a scalar"),
        ("data.validation=20%", "write a fraction as 0.2"),
        ("data.validation=20", "data.validation: should be less than 1"),
        ("data.ignore=[a", "override: data.ignore: not valid YAML"),
        ("seed", "not an override"),
    ],
)
def test_invalid_override_error_reports_key_and_cause(override, message):
    with pytest.raises(ConfigError) as exc_info:
        load_config("", override)
    assert message in str(exc_info.value)


def test_error_raised_after_data_loading_reports_config_line():
    Path("c.yaml").write_text(CONFIG + "early_stopping:\n  metric: rmse")
    assert "error: c.yaml:11: early_stopping.metric: " in run_cli("fit", "c.yaml").err


def test_scalars_are_coerced_to_their_field_types():
    config = load_config(
        "optimizer: {learning_rate: 3e-4}\nregularizer:\n",
        "data.target=no",
        "data.classes=[01, 1, 1.0, true, null]",
        "data.columns.Sepal.Width=number",
        "training.epochs=1e3",
        "data.missing=-200",
    )
    assert config.optimizer.learning_rate == 3e-4
    assert config.training.epochs == 1000
    assert config.data.target == "no"
    assert config.data.classes == ["01", "1", "1.0", "true", "null"]
    assert config.data.columns == {"Sepal.Width": "number"}
    assert config.data.missing == ["-200"]
    assert load_config("", "optimizer.learning_rate=3e-4").optimizer.learning_rate == 3e-4


def test_nested_override_expands_type_shorthand():
    config = load_config(
        "optimizer: lbfgs",
        "optimizer.memory=5",
        "optimizer.after=adam",
        "optimizer.after.schedule=step",
        "optimizer.after.schedule.every=7",
        "model.output=softmax",
        "model.output.frozen=true",
    )
    assert config.optimizer.memory == 5
    assert config.optimizer.after.schedule.every == 7
    assert config.model.output.frozen


@pytest.mark.parametrize(("setting", "expected_type"), [("noise_refits=false", "linear"), ("components=5", "mixture")])
def test_output_type_is_inferred_from_type_specific_key(setting, expected_type):
    assert load_config("", f"model.output.{setting}").model.output.type == expected_type


def iter_schema_keys(schema, node, key=()):
    """Yield each dotted key of up to 4 segments under `node`, with its enum values, or [None] if it has none."""
    if "$ref" in node:
        node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    yield ".".join(key), node.get("enum", [node.get("const")])
    for member in node.get("anyOf", []) + node.get("oneOf", []):
        yield from iter_schema_keys(schema, member, key)
    if len(key) < 4:
        for name, child in node.get("properties", {}).items():
            yield from iter_schema_keys(schema, child, (*key, name))
        if "items" in node:
            yield from iter_schema_keys(schema, node["items"], (*key, "0"))


SCHEMA = Config.model_json_schema()
ENUM_ASSIGNMENTS = [(key, value) for key, values in iter_schema_keys(SCHEMA, SCHEMA) for value in values if key]
DOTTED_KEYS = sorted({key for key, _ in ENUM_ASSIGNMENTS})
EDGE_CASE_NUMBERS = [0, 1, 2, -1, 0.5, 1e-300, 1e300, 10**30, float("nan")]
EDGE_CASE_STRINGS = ["", "a", "sex", "year", "\0", "*", "[", "é" * 300]
value_strategy = st.recursive(
    st.sampled_from([*EDGE_CASE_NUMBERS, True, None, *EDGE_CASE_STRINGS]),
    lambda child: st.lists(child, max_size=3) | st.dictionaries(st.sampled_from(["type", "0", "sex", ""]), child),
    max_leaves=3,
)
assignment_strategy = st.sampled_from(ENUM_ASSIGNMENTS) | st.tuples(st.sampled_from(DOTTED_KEYS), value_strategy)


def assert_success_or_user_error(result):
    """Assert that `result` is a success, or a config or data error with a message."""
    assert result.exit_code in (0, 2, 3), result.err
    if result.exit_code != 0:
        assert "error: " in result.err


@settings(DETERMINISTIC, max_examples=300)
@given(st.lists(assignment_strategy, min_size=1, max_size=2))
def test_fuzzed_overrides_raise_no_unhandled_exception(assignments):
    overrides = [f"{key}={dump_inline(value)}" for key, value in assignments]
    assert_success_or_user_error(run_cli("fit", "p.yaml", *overrides, "--dry-run"))


@settings(DETERMINISTIC, max_examples=200)
@given(st.integers(0, len(CONFIG)), st.integers(0, 3), st.text(" \n\t:-,[]{}#&*!|>'\"%?0.e\\\r\x85é", max_size=3))
def test_fuzzed_config_text_raises_no_unhandled_exception(offset, deleted_count, inserted_text):
    Path("c.yaml").write_text(CONFIG[:offset] + inserted_text + CONFIG[offset + deleted_count :], "utf-8")
    assert_success_or_user_error(run_cli("fit", "c.yaml", "--dry-run"))
