"""The JSON Schema that `nntrain schema` prints accepts and rejects the same configs as the loader."""

import pytest
from jsonschema import Draft202012Validator

from nntrain.config.config import Config
from nntrain.config.loading import load_document
from nntrain.config.yaml_io import read_yaml
from nntrain.errors import ConfigError
from tests.commands import PENGUINS, ROOT, run_cli

DATA_SECTION = "data: {train: a.csv}\n"
VALID_CONFIGS = [
    DATA_SECTION + "optimizer: adam",
    DATA_SECTION + "optimizer: {learning_rate: 1e-3, schedule: cosine}",
    DATA_SECTION + "optimizer: {type: lbfgs, after: momentum}",
    DATA_SECTION + "model: {output: softmax, layers: [{type: residual, layers: [{type: dense, units: 1e2}]}]}",
    DATA_SECTION + "model:\ntraining:\nregularizer:\nearly_stopping:",
    DATA_SECTION + "regularizer: {weight_decay: evidence}",
    "data: {train: a.csv, target: 2020, classes: [0, 1], ignore: year, missing: -200, sheet: 2, relabel: {a: true}}",
]
INVALID_CONFIGS = [
    ("seed: 1", "data: this setting is required"),
    (DATA_SECTION + "optimizer: adma", "'adma' is not a valid choice"),
    (DATA_SECTION + "optimizer: {learning_rte: 1e-3}", "learning_rte: unknown key"),
    (DATA_SECTION + "optimizer: {type: lbfgs, learning_rate: 0.1}", "does not accept `learning_rate`"),
    (DATA_SECTION + "optimizer: {type: lbfgs, after: cg}", "'cg' is not a valid choice"),
    (DATA_SECTION + "model: {layers: [{type: dense}]}", "units: this setting is required"),
    (DATA_SECTION + "model: {layers: [{type: dense, units: 4, activation: 3}]}", "3 is not a valid choice"),
    ("data: {train: a.csv, test: 1.5}", "test: should be less than 1"),
]


@pytest.fixture(scope="module")
def validator():
    schema = run_cli("schema").parse_json()
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("text", VALID_CONFIGS)
def test_schema_and_loader_accept_valid_config(validator, text, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    validator.validate(read_yaml(path).value)
    assert load_document(path).validate(Config).data.train.name == "a.csv"


@pytest.mark.parametrize(("text", "message"), INVALID_CONFIGS)
def test_schema_and_loader_reject_invalid_config(validator, text, message, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    assert not validator.is_valid(read_yaml(path).value)
    with pytest.raises(ConfigError, match=message):
        load_document(path).validate(Config)


def test_schema_accepts_every_config_in_repository(validator):
    paths = [*ROOT.glob("configs/**/*.yaml"), *ROOT.glob("tests/fixtures/*/*/config.yaml")]
    assert paths
    assert [path for path in paths if not validator.is_valid(read_yaml(path).value)] == []


def test_init_writes_valid_config_with_schema_directive(validator, tmp_path):
    path = tmp_path / "config.yaml"
    run_cli("init", PENGUINS, "--target", "species", "-o", path)
    assert "yaml-language-server: $schema=" in path.read_text()
    validator.validate(read_yaml(path).value)
