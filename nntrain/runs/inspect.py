"""Builds the `Inspector` of `nntrain inspect` from the training rows and objective that a run directory records."""

import logging
from collections.abc import Mapping
from typing import Any

from nntrain.errors import ConfigError
from nntrain.inspection.inspector import Inspector, read_inspection_data
from nntrain.model.model import Model
from nntrain.runs.load import reload_splits
from nntrain.runs.run_directory import RunDirectory

log = logging.getLogger("nntrain")


def build_inspector(model: Model, data: str | None, read_options: Mapping[str, Any]) -> Inspector:
    """Return an inspector for the rows of the file `data`, or for the run's training rows if `data` is None."""
    objective_record = RunDirectory(model.run).read_record().get("objective") if model.run else None
    if data is not None:
        dataset, labeled_dataset = read_inspection_data(model, data, read_options)
        return Inspector(model, dataset, labeled_dataset, objective_record)
    if read_options:
        raise ConfigError(
            "read options do not apply to the run's train split, which uses the options of the training config",
            ("data", next(iter(read_options))),
            hint="pass a DATA file, or remove the override",
        )
    try:
        train = reload_splits(model).train
    except ConfigError as error:
        log.info("Only the layers are shown, because the training rows are unavailable: %s", error)
        return Inspector(model, None, None)
    return Inspector(model, train, train, objective_record)
