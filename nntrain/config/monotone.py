"""Checks `model.monotone`, and builds the network body that enforces it."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

import numpy as np

from nntrain.config.heads import describe_targets, is_binary
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.heads.targets import ClassTargets
from nntrain.io.table import format_names
from nntrain.layers.base import Layer, Sequential
from nntrain.layers.linear_path import LinearPath
from nntrain.layers.monotone import Constraints, Monotone
from nntrain.network.network import BodyBuilder

if TYPE_CHECKING:
    from nntrain.config.config import Config
    from nntrain.config.data_splits import DataSplits
    from nntrain.preprocessing.schema import Schema

KEY = ("model", "monotone")


def check_monotone(config: Config, splits: DataSplits) -> None:
    """Raise ConfigError if `config` constrains a column that is not a number input, or has a conflicting setting."""
    schema = splits.encoder.schema
    if schema.shape:
        raise ConfigError("does not support a model that reads images or signals", KEY, hint="remove this setting")
    for name in config.model.monotone or ():
        if name not in schema.number_indices:
            cause, hint = _describe_invalid_column(name, schema)
            raise ConfigError(cause, (*KEY, name), hint=hint)
    if config.regularizer.uses_evidence:
        cause = "conflicts with weight_decay 'evidence', whose predictive variance is not monotone in the inputs"
        raise ConfigError(cause, KEY, hint="set regularizer.weight_decay to a number")


def _describe_invalid_column(name: str, schema: Schema) -> tuple[str, str]:
    """Return the cause and the hint of the error for the column `name`, which is not a number input of `schema`."""
    if name in schema.input_names:
        kind = schema.columns[schema.input_names.index(name)].kind
        hint = f"if its cells are numbers, set data.columns to {{{name!r}: number}}; otherwise remove the constraint"
        return f"requires a number column, but {name!r} is a {kind} column", hint
    if name in schema.target_names:
        return f"{name!r} is a target", "name the input column in which the prediction must be monotone"
    if schema.exposure and name == schema.exposure.name:
        return f"{name!r} is the exposure, to which the prediction is proportional", "remove the constraint"
    if name in schema.file_columns:
        return f"{name!r} is not an input of the model", "list it in data.inputs, or remove the constraint"
    matches = get_close_matches(name, schema.number_indices, 1)
    hint = (
        f"did you mean {matches[0]!r}?"
        if matches
        else f"its number inputs are {format_names(list(schema.number_indices))}"
    )
    return f"the training data has no column {name!r}", hint


def build_constraints(directions: Mapping[str, str], inputs: InputSpec, head: Head) -> Constraints:
    """Return the constraints for `directions` by column, or raise ConfigError if `head` does not support any."""
    logits = head.get_monotone_logits()
    if logits is None and isinstance(head.targets, ClassTargets) and not is_binary(head.targets):
        cause = f"requires a numeric target or 2 classes, but {describe_targets(head.targets)}"
        raise ConfigError(cause, KEY, hint="set data.task to regression if the classes are ordered numbers")
    if logits is None:
        cause = f"the prediction of a {head.title} is not monotone in its logits"
        raise ConfigError(cause, KEY, hint="remove model.output, or this setting")
    names = sorted(directions)
    indices = np.array([inputs.number_indices[name] for name in names])
    signs = np.array([1.0 if directions[name] == "increasing" else -1.0 for name in names])
    free_logits = [index for index in logits.free if index not in head.constant_logits]
    return Constraints(indices, signs, logits.increasing, free_logits)


def build_monotone_body(
    build_body: BodyBuilder, inputs: InputSpec, constraints: Constraints, layers: Sequence[Layer]
) -> Sequential:
    """Return the result of `build_body` for `layers` under `constraints`."""
    monotone = Monotone(layers, inputs, constraints)
    body = build_body([monotone])
    if isinstance(body, LinearPath):
        monotone.replace_line_terms(body)
    return body
