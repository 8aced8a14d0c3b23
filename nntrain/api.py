"""The Python API. It raises the exceptions of `nntrain.errors`, and logs notes and warnings to the logger "nntrain"."""

import logging
import os
from pathlib import Path
from time import monotonic
from typing import Any

from nntrain.config.loading import ConfigSource, Overrides, load_document
from nntrain.model.model import Model
from nntrain.runs.load import load_run

__all__ = ["Model", "fit", "load"]

type PathLike = str | os.PathLike[str]


def fit(
    config: ConfigSource = None,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
) -> Model:
    """Train, write a run directory, and return the model, whose `metrics` are the output of `fit --json`.

    `config` is a YAML file or a dict. `overrides` maps dotted keys to values, or lists "KEY=VALUE" strings.
    `data.train` may be a data frame, an Arrow table, a dict of columns or an array.

    Without `out`, each call writes a new directory `runs/<name>.<n>`, to which `runs/<name>` then links.
    """
    start_time = monotonic()
    from nntrain.runs.fit import FitRequest, fit_run
    from nntrain.runs.numbered_runs import fit_numbered_run

    document = load_document(config, overrides)
    source = _extract_in_memory_source(document.values.get("data"))
    source_run = Path(init_from) if init_from else None
    request = FitRequest(document, Path(out) if out else None, resume, source_run, source, start_time)
    result = fit_run(request) if out else fit_numbered_run(request)
    for warning in result.warnings:
        logging.getLogger("nntrain").warning(warning)
    return _resolve_run_path(result.model)


def load(run: PathLike = "config.yaml") -> Model:
    """Load the model of `run`: a run directory, a model.h5, or a config file, which resolves to its latest run."""
    return _resolve_run_path(load_run(Path(run)))


def _resolve_run_path(model: Model) -> Model:
    """Make `model.run` independent of the working directory and of the link to the latest run, and return `model`."""
    if model.run:
        model.run = model.run.resolve()
    return model


def _extract_in_memory_source(data_block: Any) -> Any:
    """Return `data_block["train"]` if it is in-memory data, and replace it with the standard input path "-"."""
    if not isinstance(data_block, dict) or isinstance(data_block.get("train"), str | int | float | None):
        return None
    source = data_block["train"]
    data_block["train"] = "-"
    return source
