"""The hyperparameters that the evidence framework estimated, with the original column names and units."""

from typing import TypedDict

import numpy as np

from nntrain.model.model import Model


class WeightGroupJson(TypedDict):
    name: str
    weight_decay: float
    effective_parameters: float


class InputGroupJson(WeightGroupJson):
    relevance: float


class EvidenceJson(TypedDict):
    log_evidence: float
    effective_parameters: float
    parameters: int
    noise: dict[str, float] | None  # the standard deviation of each numeric target
    layers: list[WeightGroupJson]
    inputs: list[InputGroupJson]  # in order of decreasing relevance


def summarize_evidence(model: Model) -> EvidenceJson | None:
    """Return the summary of `model.primary_member`, or None if that member has no posterior.

    The relevance of an input is the square root of its saliency, relative to the largest. The weight decay alone would
    be misleading, because a strong linear effect needs smaller weights than a weak nonlinear one.
    """
    member = model.primary_member
    posterior = member.posterior
    if posterior is None:
        return None
    priors = posterior.priors
    precisions = posterior.precisions
    input_names = _get_input_group_names(model) if priors.input_group_count else []
    groups: list[WeightGroupJson] = [
        {"name": name, "weight_decay": float(alpha / precisions.decay_scale), "effective_parameters": float(gamma)}
        for name, alpha, gamma in zip(
            [*input_names, *priors.layer_names], precisions.groups, priors.sum_by_group(posterior.gammas), strict=True
        )
    ]
    effects = np.sqrt(np.maximum(posterior.saliencies, 0))
    inputs: list[InputGroupJson] = [
        {**groups[int(index)], "relevance": float(effects[index] / (effects.max() or 1))}
        for index in np.argsort(-effects, kind="stable")
    ]
    noise = None
    if member.head.needs_noise:
        noise_stds = member.head.decode_noise(precisions.noise**-0.5)
        noise = dict(zip(model.targets.names, noise_stds.tolist(), strict=True))
    return {
        "log_evidence": posterior.log_evidence,
        "effective_parameters": float(np.sum(posterior.gammas)),
        "parameters": len(posterior.gammas),
        "noise": noise,
        "layers": groups[priors.input_group_count :],
        "inputs": inputs,
    }


def _get_input_group_names(model: Model) -> list[str]:
    encoder = model.encoder
    numeric_names = encoder.feature_names[: encoder.input_spec.shape[0]]
    return numeric_names + [column.name for column in encoder.schema.categorical_columns]
