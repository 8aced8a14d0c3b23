"""The analyses of `nntrain inspect`, and the keys of its JSON output."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from nntrain.data.disk_dataset import collect_chunks
from nntrain.data.inference_data import read_batches
from nntrain.dataset import ArrayDataset, Dataset
from nntrain.errors import DataError
from nntrain.inspection.evidence_summary import EvidenceJson, summarize_evidence
from nntrain.inspection.feature_importance import FeatureImportanceJson, compute_feature_importance, subsample_dataset
from nntrain.inspection.loss_surface import (
    MAX_PASS_MAC_COUNT,
    MIN_SAMPLE_ROWS,
    CurvatureJson,
    GradientJson,
    LossSurface,
    estimate_forward_mac_count,
)
from nntrain.layers.base import Shape
from nntrain.model.model import Model
from nntrain.network.gradients import SATURATION_THRESHOLDS, measure_saturation
from nntrain.stored_format import ObjectiveRecord

log = logging.getLogger("nntrain")

MIN_SATURATED_FRACTION = 0.9  # of a unit's inputs, for the unit to count as saturated


class LayerJson(TypedDict):
    name: str
    title: str
    shape: Shape
    parameters: int


class ActivationJson(TypedDict):
    name: str
    activation: str
    units: int
    dead: int | None  # None for tanh and sigmoid
    saturated: int | None  # None for all other activations
    flat: float  # the fraction of all inputs at which the derivative is near 0


class UnitsJson(TypedDict):
    rows: int
    layers: list[ActivationJson]


class InputsJson(TypedDict):
    rows: int
    slope_of: str  # the output whose derivatives `ranking` lists
    ranking: list[FeatureImportanceJson]


class InspectionJson(TypedDict):
    layers: list[LayerJson]
    parameters: int
    members: int
    rows: int
    units: UnitsJson | None
    inputs: InputsJson | None
    gradient: GradientJson | None
    curvature: CurvatureJson | None
    evidence: EvidenceJson | None


class Inspector:
    """Analyzes `model` on `dataset`, whose rows with targets are `labeled_dataset`. Either may be None.

    Feature importance describes the whole ensemble, and all other results describe `model.primary_member`.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset | None,
        labeled_dataset: Dataset | None,
        objective_record: ObjectiveRecord | None = None,
    ) -> None:
        self.model = model
        self.dataset = dataset
        self.labeled_dataset = labeled_dataset
        self.objective_record = objective_record
        self.network = model.primary_member.build_float64_network()

    @cached_property
    def loss_surface(self) -> LossSurface | None:
        """The training objective, or None if no row has targets."""
        if not self.labeled_dataset:
            return None
        posterior = self.model.primary_member.posterior
        return LossSurface(self.network, self.labeled_dataset, posterior, self.objective_record)

    def summarize_model(self) -> InspectionJson:
        dataset = self.dataset
        units = self._summarize_units(dataset) if dataset else None
        inputs = self._summarize_inputs(dataset) if dataset else None
        gradient = curvature = None
        if self.loss_surface:
            gradient = self.loss_surface.summarize_gradient()
            curvature = self.loss_surface.summarize_curvature(gradient)
        return {
            "layers": self._summarize_layers(),
            "parameters": self.network.parameter_count,
            "members": len(self.model.members),
            "rows": len(dataset) if dataset else 0,
            "units": units,
            "inputs": inputs,
            "gradient": gradient,
            "curvature": curvature,
            "evidence": summarize_evidence(self.model),
        }

    def _summarize_layers(self) -> list[LayerJson]:
        return [
            {"name": layer.name, "title": layer.title, "shape": layer.shape, "parameters": layer.parameters}
            for layer in self.network.summarize_layers()
        ]

    def _summarize_units(self, dataset: Dataset) -> UnitsJson:
        max_row_count = MAX_PASS_MAC_COUNT // estimate_forward_mac_count(self.network)
        sample = subsample_dataset(dataset, max(max_row_count, MIN_SAMPLE_ROWS))
        layers: list[ActivationJson] = []
        for name, activation, fractions in measure_saturation(self.network, sample):
            can_saturate = activation in SATURATION_THRESHOLDS
            layers.append(
                {
                    "name": name,
                    "activation": activation,
                    "units": len(fractions),
                    "dead": None if can_saturate else int(np.sum(fractions == 1)),
                    "saturated": int(np.sum(fractions >= MIN_SATURATED_FRACTION)) if can_saturate else None,
                    "flat": float(fractions.mean()),
                }
            )
        return {"rows": len(sample), "layers": layers}

    def _summarize_inputs(self, dataset: Dataset) -> InputsJson:
        importances, row_count = compute_feature_importance(self.model, dataset)
        importances.sort(key=lambda importance: -importance.effect)
        return {
            "rows": row_count,
            "slope_of": self.model.head.output_names[-1],
            "ranking": [importance.to_json() for importance in importances],
        }


def read_inspection_data(
    model: Model, data: str, read_options: Mapping[str, Any]
) -> tuple[Dataset | None, Dataset | None]:
    """Return all rows of the file `data`, and its rows with targets, which are None if the targets are unreadable."""
    labeled_masks = []

    def iter_unfiltered_chunks() -> Iterator[ArrayDataset]:
        for batch in read_batches(model.encoder, data, read_options, with_targets=True):
            all_rows = np.arange(len(batch.dataset.numeric))
            labeled_masks.append(np.isin(all_rows, batch.dataset.row_indices))
            yield replace(batch.dataset, row_indices=all_rows)

    try:
        dataset = collect_chunks(iter_unfiltered_chunks())
    except DataError as error:
        if data == "-":  # standard input cannot be read twice
            raise
        batches = read_batches(model.encoder, data, read_options, with_targets=False)
        dataset = collect_chunks(batch.dataset for batch in batches)
        log.warning("The gradient and the curvature are omitted, because they require targets: %s", error)
        return dataset or None, None
    return dataset, dataset.take(np.flatnonzero(np.concatenate(labeled_masks)))
