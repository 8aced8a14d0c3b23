"""Feature importance: the contribution of each input column to the variance of a model's outputs."""

import math
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np

from nntrain.data.disk_dataset import load_into_memory
from nntrain.dataset import Array, ArrayDataset, Dataset, copy_rows
from nntrain.inspection.jacobian import PROJECTION_COUNT, Jacobian, SketchedJacobian
from nntrain.layers.category_gates import CategoryGates
from nntrain.layers.embeddings import NumericEmbedding
from nntrain.layers.target_encoding import TargetEncoding
from nntrain.model.model import Model
from nntrain.preprocessing.encoder import Encoder
from nntrain.rng import make_rng, sample_indices

MIN_ROWS = 16
MAX_ROWS = 5000
MIN_IMAGE_ROWS = 64  # of a table with an image column
MAX_IMAGE_ROWS = 500
IMAGE_INDEX = -1  # among the indices of the other columns
MAX_MAC_COUNT = 2 * 10**10  # a large model is evaluated on fewer rows, to stay within this cost
MAX_ROW_MAC_COUNT = 5 * 10**9  # above this cost for one row, a cheaper estimator is used
LOGIT_MAC_COUNT = 200  # the cost of one logit in a predictive distribution
GRADIENT_PASSES = 3  # the cost of one input gradient, in forward passes
MAX_EXACT_CLASSES = 30  # with more classes, the Jacobian is sketched


class FeatureImportanceJson(TypedDict):
    name: str
    effect: float
    share: float
    slope: float | None


class FeatureImportance(NamedTuple):
    """The importance of the input column or pixel `name`.

    `effect` is the standard deviation of the output when only this input varies over the rows, in the target's units or
    as a probability. For several outputs it is the root mean square, with each output divided by `Head.output_scales`.
    """

    name: str
    effect: float
    variance_fraction: float  # effect^2 / sum(effect^2)
    slope: float | None  # the mean derivative, if the input is numeric and the output is a scalar

    def to_json(self) -> FeatureImportanceJson:
        return {"name": self.name, "effect": self.effect, "share": self.variance_fraction, "slope": self.slope}


def compute_feature_importance(model: Model, dataset: Dataset) -> tuple[list[FeatureImportance], int]:
    """Return the importance of each input column or pixel, and the number of rows sampled from `dataset`."""
    encoder = model.encoder
    if encoder.schema.has_mixed_inputs:
        return _compute_mixed_importance(model, dataset)
    class_count = len(model.head.class_labels)
    permuted_columns = _choose_permuted_columns(model)
    jacobian_class = SketchedJacobian if _should_sketch(model) else Jacobian
    is_differentiated = ~np.isin(_find_categorical_columns(model.encoder), permuted_columns)
    jacobian = jacobian_class(model, np.flatnonzero(is_differentiated).tolist())
    max_row_count = max(MAX_MAC_COUNT // _estimate_row_mac_count(jacobian, len(permuted_columns)), MIN_ROWS)
    sample = subsample_dataset(dataset, min(MAX_ROWS, max_row_count))
    feature_variances, mean_derivatives = _compute_first_order_statistics(jacobian, sample)

    if encoder.schema.shape:
        names = jacobian.input_names
        numeric_names = names
        column_indices = np.arange(len(names))
    else:
        names = [column.name for column in encoder.columns]
        numeric_names = [column.name for column in encoder.columns if column.is_numeric]
        column_indices = encoder.feature_column_indices[jacobian.feature_indices]
    variances = np.maximum(np.bincount(column_indices, feature_variances, len(names)), 0.0)
    if permuted_columns:
        rows = copy_rows(load_into_memory(sample))
        variances[permuted_columns] = _compute_permutation_variances(model, rows, permuted_columns)

    derivatives_by_name = {}
    if len(jacobian.output_names) == 1 or class_count == 2:
        # In reverse order, so that a numeric feature takes precedence over a later feature with the same name.
        all_derivatives = dict(zip(jacobian.input_names[::-1], mean_derivatives[::-1].tolist(), strict=True))
        derivatives_by_name = {name: all_derivatives[name] for name in numeric_names}
    fractions = variances / (variances.sum() or 1)
    importances = [
        FeatureImportance(name, effect, fraction, derivatives_by_name.get(name))
        for name, effect, fraction in zip(names, np.sqrt(variances).tolist(), fractions.tolist(), strict=True)
    ]
    return importances, len(sample)


def _compute_mixed_importance(model: Model, dataset: Dataset) -> tuple[list[FeatureImportance], int]:
    """Return the permutation importance of the image, as one input, and then of each other column."""
    names = model.encoder.schema.required_names
    max_row_count = min(MAX_MAC_COUNT // (len(names) * _count_forward_macs(model)), MAX_IMAGE_ROWS)
    rows = copy_rows(load_into_memory(subsample_dataset(dataset, max(max_row_count, MIN_IMAGE_ROWS))))
    variances = np.array(_compute_permutation_variances(model, rows, [IMAGE_INDEX, *range(len(names) - 1)]))
    fractions = variances / (variances.sum() or 1)
    fields = zip(names, np.sqrt(variances).tolist(), fractions.tolist(), strict=True)
    return [FeatureImportance(*values, slope=None) for values in fields], len(rows)


def subsample_dataset(dataset: Dataset, max_row_count: int) -> Dataset:
    return dataset if len(dataset) <= max_row_count else dataset.take(sample_indices(len(dataset), max_row_count))


def _should_sketch(model: Model) -> bool:
    """Return whether the gradients of all classes are too expensive, so that random projections replace them."""
    class_count = len(model.head.class_labels)
    is_expensive = class_count * GRADIENT_PASSES * _count_forward_macs(model) > MAX_ROW_MAC_COUNT
    return class_count > (PROJECTION_COUNT if is_expensive else MAX_EXACT_CLASSES)


def _count_forward_macs(model: Model) -> int:
    return sum(member.network.mac_count for member in model.members)


def _find_categorical_columns(encoder: Encoder) -> Array:
    """Return the index in `Encoder.columns` of each column of category codes."""
    return np.flatnonzero([column.is_categorical for column in encoder.columns])


def _find_text_columns(encoder: Encoder) -> Array:
    """Return the index in `Encoder.columns` of each column of tokens."""
    return np.flatnonzero([column.is_text for column in encoder.columns])


def _choose_permuted_columns(model: Model) -> list[int]:
    """Return the indices of the input columns whose importance is measured by permutation instead of by derivatives.

    A `NumericEmbedding` is steep wherever its knots are close, so its derivative does not predict its variance, and all
    columns are permuted if `MAX_ROW_MAC_COUNT` allows it. Otherwise only text columns and embedded categorical columns
    are, which have too many derivatives, and target-encoded columns and those of `CategoryGates`, which have none.
    """
    networks = [member.network for member in model.members]
    layers = [layer for network in networks for layer in network.body.iter_layers()]
    column_count = len(model.encoder.columns)
    is_affordable = column_count * _count_forward_macs(model) <= MAX_ROW_MAC_COUNT
    if is_affordable and any(isinstance(layer, NumericEmbedding) for layer in layers):
        return list(range(column_count))
    categorical_columns = _find_categorical_columns(model.encoder)
    embedded = {int(categorical_columns[column]) for network in networks for column in network.embedding_tables}
    for layer in layers:
        if isinstance(layer, CategoryGates):
            embedded.update(categorical_columns.tolist())
        elif isinstance(layer, TargetEncoding):
            for index, is_numeric in layer.columns:
                embedded.add(int((model.encoder.feature_column_indices if is_numeric else categorical_columns)[index]))
    return sorted([*embedded, *_find_text_columns(model.encoder).tolist()])


def _estimate_row_mac_count(jacobian: Jacobian, permuted_count: int) -> int:
    """Return the approximate number of multiply-accumulate operations of `jacobian` per row."""
    model = jacobian.model
    output_count = len(jacobian.output_names)
    network_cost = _count_forward_macs(model)
    distribution_cost = LOGIT_MAC_COUNT * model.logit_count
    distribution_count = output_count if isinstance(jacobian, SketchedJacobian) else model.logit_count
    mac_count = GRADIENT_PASSES * output_count * network_cost + distribution_count * distribution_cost
    return mac_count + permuted_count * (network_cost + distribution_cost)


def _compute_first_order_statistics(jacobian: Jacobian, dataset: Dataset) -> tuple[Array, Array]:
    """Return, for each feature of `dataset`, mean(J^2) * var(feature) and the mean derivative of the last output."""
    inputs = jacobian.model.encoder.input_spec
    output_scales = jacobian.model.head.output_scales
    numeric_count = math.prod(inputs.shape)
    cardinalities = [inputs.cardinalities[column] for column in jacobian.categorical_columns]
    category_offsets = np.cumsum([0, *cardinalities])[:-1]
    numeric_variances, frequencies = _compute_input_statistics(jacobian, dataset, category_offsets)
    square_sums = np.zeros(len(jacobian.input_names))
    derivative_sums = np.zeros(len(jacobian.input_names))
    for batch in jacobian.iter_batches(dataset):
        derivatives = jacobian.compute_encoded_jacobian(batch)
        derivative_sums += (derivatives[:, -1] * jacobian.compute_encoder_derivatives(batch)).sum(0)
        derivatives /= output_scales[:, None]
        if cardinalities:  # one category replaces another, so center the derivatives within each column
            one_hot = derivatives[:, :, numeric_count:]
            column_means = np.add.reduceat(one_hot * frequencies, category_offsets, 2)
            one_hot -= np.repeat(column_means, cardinalities, 2)
        square_sums += np.square(derivatives).mean(1).sum(0)
    row_count = len(dataset)
    return square_sums * np.concatenate([numeric_variances, frequencies]) / row_count, derivative_sums / row_count


def _compute_input_statistics(jacobian: Jacobian, dataset: Dataset, category_offsets: Array) -> tuple[Array, Array]:
    """Return the variance of each encoded numeric feature, and the frequency of each one-hot feature, in `dataset`."""
    inputs = jacobian.model.encoder.input_spec
    sums = np.zeros(math.prod(inputs.shape))
    square_sums = np.zeros_like(sums)
    counts = np.zeros(len(jacobian.input_names) - len(sums))
    first_row = None  # subtracted from every row, to avoid catastrophic cancellation
    for batch in jacobian.iter_batches(dataset):
        if first_row is None:
            first_row = batch.numeric[0].astype(float)
        shifted = batch.numeric - first_row
        sums += shifted.sum(0)
        square_sums += np.square(shifted).sum(0)
        codes = batch.category_codes[:, jacobian.categorical_columns]
        one_hot_indices = (codes + category_offsets)[codes >= 0]
        counts += np.bincount(one_hot_indices, minlength=len(counts))
    row_count = len(dataset)
    return square_sums / row_count - np.square(sums / row_count), counts / row_count


def _compute_permutation_variances(model: Model, dataset: ArrayDataset, columns: list[int]) -> list[float]:
    """Return Jansen's estimate for each of `columns`: half the mean squared change in the outputs when permuted."""
    head = model.head
    order = make_rng(0, "swapping").permutation(len(dataset))
    permutation = np.roll(order, 1)[order.argsort()]  # a single cycle, so no row maps to itself
    outputs = head.compute_outputs(model.predict_distribution(dataset))
    variances = []
    for column_index in columns:
        permuted = _permute_column(model.encoder, dataset, column_index, permutation)
        permuted_outputs = head.compute_outputs(model.predict_distribution(permuted))
        variances.append(np.square((permuted_outputs - outputs) / head.output_scales).mean() / 2)
    return variances


def _permute_column(encoder: Encoder, dataset: ArrayDataset, column_index: int, permutation: Array) -> ArrayDataset:
    """Return `dataset` with `encoder.columns[column_index]`, or with its image, in the order `permutation`."""
    if column_index == IMAGE_INDEX:
        return replace(dataset, numeric=dataset.numeric[permutation])
    if encoder.schema.has_mixed_inputs:
        table = _permute_column(encoder.table_encoder, dataset.drop_image(), column_index, permutation)
        return replace(table, numeric=dataset.numeric, column_features=table.numeric)

    def permute(array: Array, source_columns: Array) -> Array:
        permuted = array.copy()
        permuted[:, source_columns == column_index] = array[:, source_columns == column_index][permutation]
        return permuted

    if dataset.tokens is not None and encoder.columns[column_index].is_text:
        is_permuted = _find_text_columns(encoder) == column_index
        rows = np.where(is_permuted, permutation[:, None], np.arange(len(dataset))[:, None])
        dataset = replace(dataset, tokens=dataset.tokens[rows])
    return replace(
        dataset,
        numeric=permute(dataset.numeric, encoder.feature_column_indices[: dataset.numeric.shape[1]]),
        category_codes=permute(dataset.category_codes, _find_categorical_columns(encoder)),
    )
