"""Converts a `Model` to ONNX: the encoder, each member's network, and the weighted mixture of their predictions."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nntrain.dataset import Array
from nntrain.errors import ConfigError, WriteError
from nntrain.export.graph import FILE_SIGNATURE, Graph, Value, concatenate_values
from nntrain.export.inputs import build_encoder_graph, build_input_metadata, choose_input_name, get_input_names
from nntrain.export.layers import EncodedInputs, add_parameter_constants, translate_network
from nntrain.export.posterior import build_logit_variances
from nntrain.heads.calibration import CalibrationCurve
from nntrain.heads.onnx import OnnxComponents
from nntrain.io.atomic_write import atomic_write, translate_write_errors
from nntrain.model.member import Member
from nntrain.model.model import Model
from nntrain.runs.output_guard import OutputKind, check_output_path
from nntrain.uncertainty.distance import MAX_DISTANCE, TrainingRange

MAX_CONSTANT_BYTES = 2 * 10**9  # a protobuf message is limited to 2 GiB


def export_model(model: Model, path: Path) -> None:
    """Write `model` to `path` atomically. Only an empty file or a previous export is overwritten."""
    kind = OutputKind("an ONNX export of nntrain", lambda _, prefix: prefix.startswith(FILE_SIGNATURE), WriteError)
    check_output_path(path, "-o", kind)
    proto = to_onnx(model)
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())


def to_onnx(model: Model) -> onnx.ModelProto:
    """Return the ONNX model that computes the predictions of `model` from raw inputs."""
    head = model.head
    names = get_input_names(model.encoder.schema, head.onnx_output_names)
    exposure = model.encoder.schema.exposure
    exposure_names = [choose_input_name(exposure.name, (*names, *head.onnx_output_names))] if exposure else []
    graph = Graph(reserved_names=names + exposure_names)
    inputs = build_encoder_graph(graph, model.encoder, names)
    for name in exposure_names:
        inputs = inputs._replace(log_exposures=graph.add_input(name, np.float64, [1]).apply_operator("Log"))
    member_components = [_build_member_components(graph, member, inputs) for member in model.members]
    mixture = _mix_components(member_components, model.member_weights)
    calibration = graph.add_constant(
        [[np.broadcast_to(model.calibration_factor, len(head.independent_heads))]], np.float64
    )
    if model.calibration_curves:
        by_head = zip(model.calibration_curves, mixture if isinstance(mixture, list) else [mixture], strict=True)
        calibration *= concatenate_values([_build_curve_factors(*pair) for pair in by_head], axis=2)
    if model.training_range and inputs.numeric:
        factors = _build_distance_factors(model.training_range, inputs.numeric.cast(np.float64))
        calibration *= factors
        if model.training_range.prior_logits:
            mixture = _add_prior_logits(mixture, model.training_range.prior_logits, factors.reshape_rows(1))
    outputs = head.build_onnx_outputs(mixture, calibration, model.threshold)
    _check_graph_size(graph)
    metadata = head.onnx_metadata | build_input_metadata(model.encoder.schema, names)
    if head.positive_classes:
        metadata |= {"positive_classes": head.positive_classes, "threshold": model.threshold}
    return graph.to_proto(outputs, {key: json.dumps(value) for key, value in metadata.items()})


def _check_graph_size(graph: Graph) -> None:
    byte_count = sum(value.array.nbytes for value in graph.values if value.array is not None)
    if byte_count > MAX_CONSTANT_BYTES:
        raise ConfigError(
            f"the model requires {byte_count / 1e9:.1f} GB, but an ONNX file is limited to 2 GB",
            hint="reduce model.ensemble or the sizes in model.layers",
        )


def _build_member_components(graph: Graph, member: Member, inputs: EncodedInputs) -> OnnxComponents:
    """Build the graph of `member.predict_distribution` for the encoded `inputs`."""
    network = member.network
    constants = add_parameter_constants(graph, network)
    network_output = translate_network(network, inputs, constants)
    logits = network_output.cast(np.float64)
    noise = graph.add_constant(
        [np.ones(len(network.targets.names)) if member.noise is None else member.noise], np.float64
    )
    if member.posterior:
        variances = build_logit_variances(network, member.posterior, network_output, constants)
        logits, noise = member.posterior.laplace_support.add_logit_variance(logits, noise, variances)
    return member.head.build_onnx_components(logits, noise)


def _build_curve_factors(curve: CalibrationCurve | None, mixed: OnnxComponents) -> Value:
    """Build the graph of `curve.compute_factors` for the `mixed` components of one head, or ones without a curve."""
    if curve is None:
        return mixed.log_weights.gather([0]) * 0 + 1
    knots, log_factors = curve
    means = mixed.average_components(mixed.centers).gather([0])
    fractions = ((means - knots[:-1]) / np.diff(knots)).apply_operator("Clip", 0, 1)
    return ((fractions * np.diff(log_factors)).reduce_sum() + log_factors[0]).apply_operator("Exp").reshape_rows(1, 1)


def _build_distance_factors(training_range: TrainingRange, features: Value) -> Value:
    """Build the graph of `TrainingRange.compute_factors` for the (N, features) encoded `features`."""
    low, high, rates, _ = training_range
    distances = (low - features).apply_operator("Max", features - high, 0) / (high - low)
    growth = ((distances.apply_operator("Min", MAX_DISTANCE).apply_operator("Exp") - 1) * rates).apply_operator(
        "ReduceMax", axes=[1]
    )
    return (growth + 1).reshape_rows(1, 1)


def _add_prior_logits(mixture: Any, prior_logits: Sequence[list[float]], factors: Value) -> Any:
    """Build the graph of `Distribution.add_prior_logits` for a result of `_mix_components` and (N, 1) `factors`."""
    if isinstance(mixture, list):
        return [_add_prior_logits(part, [logits], factors) for part, logits in zip(mixture, prior_logits, strict=True)]
    [logits] = prior_logits
    return mixture._replace(logit_offsets=(factors - 1) / factors * np.array(logits)) if logits else mixture


def _mix_components(members: Sequence[Any], weights: Array) -> Any:
    """Concatenate the components of `members`, scaling each member's component weights by its entry in `weights`.

    Each member is an `OnnxComponents`, or a list with one for each of several heads, and so is the result.
    """
    if isinstance(members[0], list):
        return [_mix_components(components, weights) for components in zip(*members, strict=True)]
    return OnnxComponents(
        concatenate_values(
            [member.log_weights + np.log(weight) for member, weight in zip(members, weights, strict=True)]
        ),
        concatenate_values([member.centers for member in members]),
        concatenate_values([member.stds for member in members]),
    )
