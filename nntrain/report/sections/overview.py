"""The title of a run's page, its metadata line, and the run's config."""

from typing import Any

import numpy as np

from nntrain.config.yaml_io import dump_yaml
from nntrain.formatting import format_duration, format_shape
from nntrain.model.model import Model
from nntrain.report.markup import Section, format_count, render_tag, render_user_text
from nntrain.report.report_data import ReportData

MAX_TITLE_TARGETS = 3
MAX_TITLE_WIDTH = 48  # of all target names together
MAX_CONFIG_CHARACTERS = 20_000


def build_title(model: Model | None) -> list[Any]:
    """Return the child nodes of the `h1` element for `model`."""
    if model is None:
        return ["No trained model"]
    if model.encoder.schema.shape and not model.encoder.columns:
        return [f"Image {model.head.report.task_name}"]
    names = model.targets.names[:MAX_TITLE_TARGETS]
    children: list[Any] = []
    for name in names:
        children += [", " if children else "Predicting ", render_user_text(name, MAX_TITLE_WIDTH // len(names))]
    if omitted_count := len(model.targets.names) - len(names):
        children.append(f" and {omitted_count:,} more")
    return children


def list_metadata(data: ReportData) -> list[str]:
    """Return the header metadata of `data`: the task, the input count and the training duration."""
    metadata = []
    if data.model:
        schema = data.model.encoder.schema
        inputs = f"{format_shape(schema.shape)} inputs" if schema.shape else format_count(len(schema.columns), "input")
        if schema.has_mixed_inputs:
            inputs += f" and {format_count(len(schema.columns), 'column')}"
        metadata += [data.model.head.report.task_description, inputs]
    if "epochs" in data.metrics:
        epochs = format_count(data.metrics["epochs"], "epoch")
        seconds = 0.0 if "member" in data.history else float(np.nansum(data.history.get("seconds", 0)))
        metadata.append(f"{epochs} in {format_duration(seconds)}" if seconds else epochs)
    return metadata


def build_config_section(data: ReportData) -> Section | None:
    if not data.config:
        return None
    text = dump_yaml(data.config.model_dump(mode="json", exclude_unset=True))
    if len(text) > MAX_CONFIG_CHARACTERS:
        text = f"{text[:MAX_CONFIG_CHARACTERS]}\n# Truncated: see config.yaml."
    details = render_tag("details", render_tag("summary", "config.yaml"), render_tag("pre", text))
    return Section("Config", "Fitting this config reproduces the run.", details)
