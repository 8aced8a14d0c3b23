"""Saliency maps: the regions of an image that support a model's prediction."""

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter, zoom

from nntrain.dataset import Array, ArrayDataset
from nntrain.model.attribution.outputs import OutputFunction, compute_target_outputs
from nntrain.model.model import Model
from nntrain.network.relevance import compute_relevance_maps

MAX_MAP_SIDE = 112
MAX_SIGNAL_LENGTH = 200
SMOOTHING_FRACTION = 0.03  # the standard deviation of the Gaussian filter, as a fraction of each side


def compute_saliency_maps(model: Model, dataset: ArrayDataset, target_index: int = 0) -> Array:
    """Return a (rows, height, width) map from 0 to 1 for each image of `dataset`, at a bounded resolution.

    For a categorical target, it is the evidence for the predicted class. For a numeric one, it is the magnitude of the
    effect on the prediction. Both are relative to the median position, and are averaged over the members.
    """
    height, width, _ = model.encoder.input_spec.shape
    shape = np.minimum([height, width], MAX_SIGNAL_LENGTH if height == 1 else MAX_MAP_SIDE)
    distribution = model.predict_distribution(dataset)
    outputs = compute_target_outputs(model.head, distribution)
    indices = np.zeros((len(dataset), len(outputs)), int)
    head = model.head.target_heads[target_index]
    is_categorical = bool(head.class_labels)
    if is_categorical:
        marginal: Any = distribution.get_marginals()[target_index]
        indices[:, target_index] = marginal.predict_classes(model.threshold, head.positive_index)

    maps = np.zeros((len(dataset), *shape))
    for member, weight in zip(model.members, model.member_weights, strict=True):
        logits = member.predict_logits(dataset).astype(float)
        function = OutputFunction(member.head, member.noise, model.calibration_factor, has_class_scores=False)
        # The gradient at the logits themselves vanishes for a confident prediction.
        d_logits = function.compute_secants(np.zeros_like(logits), logits, indices)[:, target_index]
        for relevance in compute_relevance_maps(member.build_network_view(), dataset, d_logits):
            factors = (1, *shape / relevance.shape[1:])
            maps += weight * relevance[0].size * zoom(relevance, factors, order=1, mode="nearest", grid_mode=True)
    maps = gaussian_filter(maps, SMOOTHING_FRACTION * shape, axes=(1, 2))
    maps -= np.median(maps, axis=(1, 2), keepdims=True)
    maps = np.nan_to_num(np.maximum(maps, 0) if is_categorical else np.abs(maps), posinf=0)
    return maps / np.maximum(maps.max((1, 2), keepdims=True), np.finfo(float).tiny)
