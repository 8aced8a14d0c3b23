"""A network divided into an embedding of each input by itself, and the layers that combine the inputs.

Gradient-based attribution interpolates between embedded rows. A piecewise-linear embedding has noisy derivatives, and
a category or a text has none, but the layers that follow them are smooth.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from scipy.sparse import csr_array

from nntrain.dataset import Array, ArrayDataset, InputSpec, RaggedArray
from nntrain.layers.backbone import BACKBONE_NAME
from nntrain.layers.base import Backward, Layer, Sequential
from nntrain.layers.category_gates import CategoryGates
from nntrain.layers.column_dropout import ColumnDropout
from nntrain.layers.columns import Columns
from nntrain.layers.embedded_inputs import AddedInput, EmbeddedInput, GatedInput, record_copy
from nntrain.layers.embeddings import CategoryEmbedding, NumericEmbedding
from nntrain.layers.linear_path import LinearPath, expand_inputs
from nntrain.layers.monotone import Monotone
from nntrain.layers.monotone_basis import InputMask
from nntrain.layers.scale import Scale
from nntrain.layers.target_encoding import TargetEncoding
from nntrain.layers.text_embedding import TextEmbedding
from nntrain.layers.tile import Tile
from nntrain.network.network import Network, get_input_shape
from nntrain.network.passes import Predictor

type RecordValues = Callable[[Tile, Array], Array]


class SplitNetwork:
    """Computes the logits of `network` as a function of an embedded row, each unit of which depends on one feature.

    The features are those of the table (numeric features, categorical columns and text columns), the exposure, and the
    image. The last two always have an index. If `has_pixel_columns`, the pixels are numeric features instead.
    `sources` has the feature index of each unit. The layers of `network` are modified, so it must be a copy.
    """

    def __init__(self, network: Network, has_pixel_columns: bool, threads: int | None = None) -> None:
        self.network = network
        spec = network.input_spec
        self.has_image = len(spec.shape) == 3 and not has_pixel_columns
        self.table_spec = (spec.columns or InputSpec((0,))) if self.has_image else spec
        self.first_category = math.prod(self.table_spec.shape)
        self._first_text = self.first_category + len(self.table_spec.cardinalities)
        exposure_index = self._first_text + len(self.table_spec.vocabulary_sizes)
        for parameter in network.parameters:
            parameter.frozen = True  # skips the gradients of the weights

        self._table_inputs: dict[EmbeddedInput, RecordValues] = {}
        self._text_inputs = self._split_text_layer()
        self._image_inputs: list[EmbeddedInput] = []
        layers = self._split_image_layers(exposure_index + 1, threads) if self.has_image else self._split_trunk()
        self._exposure_inputs = []
        if spec.has_exposure:
            has_offset = np.isin(np.arange(network.head.logit_count), network.head.exposure_logits)
            self._exposure_inputs = [AddedInput(np.array([exposure_index]), has_offset[:, None])]
        body: Layer = Sequential([*layers, *self._exposure_inputs])
        if network.body is not network.trunk:  # `AdjustedLogits`, whose own exposure is not loaded
            network.body.body = body  # type: ignore[attr-defined]
            body = network.body

        inputs = [*self._table_inputs, *self._text_inputs, *self._exposure_inputs, *self._image_inputs]
        self.sources = np.concatenate([layer.sources for layer in inputs])
        embed = partial(_record_concatenation, list(self._table_inputs.values()))
        self._table_predictor = _build_predictor(network, self.table_spec, threads, embed)
        unit_count = len(self.sources)
        record_logits = partial(_record_logits, body, inputs)
        self._logit_predictor = _build_predictor(network, InputSpec((unit_count,)), threads, record_logits)
        gradient_spec = InputSpec((unit_count + network.head.logit_count,))
        self._gradient_predictor = _build_predictor(
            network, gradient_spec, threads, partial(_record_gradients, body, inputs), pass_count=2
        )

    def embed_rows(self, dataset: ArrayDataset) -> Array:
        """Return the (rows, units) embedded rows of `dataset`."""
        table = dataset.drop_image() if self.network.input_spec.columns else dataset
        parts = [self.embed_table(table)]
        if dataset.tokens is not None:
            parts.append(self.embed_texts(_to_sparse_matrix(dataset.tokens[dataset.row_indices], self.table_spec)))
        if self._exposure_inputs:
            log_exposures = dataset.log_exposures
            parts.append(np.zeros((len(dataset), 1)) if log_exposures is None else log_exposures[dataset.row_indices])
        if self.has_image:
            parts.append(self._image_predictor(_wrap_array(dataset.numeric).take(dataset.row_indices)))
        return np.hstack(parts, dtype=self.network.dtype)

    def embed_table(self, table: ArrayDataset) -> Array:
        """Return the first units of the embedded rows, which depend on the numeric features and the categories."""
        return self._table_predictor(table) if self._table_inputs else np.empty((len(table), 0))

    def embed_texts(self, tf_idf: csr_array | Array) -> Array:
        """Return the units of each text column, for the (rows, n-grams of all columns) matrix `tf_idf`."""
        assert self.network.text_table
        table = self.network.text_table.view(self.network.storage).T
        bounds = pairwise(accumulate(self.table_spec.vocabulary_sizes, initial=0))
        return np.hstack([tf_idf[:, start:stop] @ table[start:stop] for start, stop in bounds])

    def embed_reference_image(self) -> Array:
        """Return the (1, units) mean features of a backbone, or else the features of an image of the mean color."""
        if self.network.blocks[0].name == BACKBONE_NAME:
            return np.zeros((1, len(self._image_inputs[0].sources)))
        spec = self.network.input_spec
        pixels = np.full(spec.shape, 0 if spec.shift is None else spec.shift, self.network.dtype)
        return self._image_predictor(_wrap_array(pixels.reshape(1, -1)))

    def compute_logits(self, embedded: Array) -> Array:
        """Return the (rows, logits) logits of the (rows, units) `embedded` rows."""
        return self._logit_predictor(_wrap_array(np.ascontiguousarray(embedded, self.network.dtype))).astype(float)

    def compute_gradients(self, embedded: Array, d_logits: Array) -> Array:
        """Return the column-major (rows, units) gradients of sum(d_logits * logits) at the `embedded` rows."""
        return self._gradient_predictor(_wrap_array(np.hstack([embedded, d_logits], dtype=self.network.dtype)))

    def _split_trunk(self) -> list[Layer]:
        """Return the layers that replace the trunk of a network without an image input."""
        trunk = self.network.trunk
        sources = self._list_input_sources()
        layers = list(trunk.children)
        if isinstance(monotone := layers[0], Monotone):
            monotone.hidden = Sequential(self._split_table_layers(monotone.hidden.children))
            constrained = monotone.constraints.indices
            basis = EmbeddedInput(monotone.basis.shape, constrained.repeat(monotone.basis.shape[0] // len(constrained)))
            self._table_inputs[basis] = partial(_record_layers, [monotone.basis])
            monotone.basis = Sequential([basis])
        else:
            layers = self._split_table_layers(layers)
        if isinstance(trunk, LinearPath):
            parameters = (trunk.weight, trunk.residual_std, trunk.bias)
            line = AddedInput(sources, *(parameter.view(self.network.storage) for parameter in parameters))
            self._table_inputs[line] = partial(_record_expansion, trunk.limits)
            layers.append(line)
        return layers

    def _split_table_layers(self, layers: Sequence[Layer]) -> list[Layer]:
        """Return `layers`, with an `EmbeddedInput` instead of the leading ones that do not combine inputs."""
        sources = self._list_input_sources()
        second_sources = np.empty(0, int)  # of the last units, which encode pairs of columns
        count = 0
        for layer in layers:
            if isinstance(layer, NumericEmbedding):
                sources = np.append(sources, sources[: layer.numeric_count].repeat(layer.units))
            elif isinstance(layer, TargetEncoding):
                features = layer.columns[:, 0] + np.where(layer.columns[:, 1], 0, self.first_category)
                first_sources, second_sources = features[layer.pairs].repeat(layer.width, 0).T
                sources = np.append(sources, first_sources)
            elif not isinstance(layer, CategoryEmbedding | ColumnDropout | InputMask | Scale):
                break
            count += 1
        shape = get_input_shape(self.table_spec) if len(self.table_spec.shape) == 3 else sources.shape
        embedded = EmbeddedInput(shape, sources)
        self._table_inputs[embedded] = partial(_record_layers, layers[:count])
        if not len(second_sources):
            return [embedded, *layers[count:]]
        # A unit of a pair becomes the mean of two copies, one for each column.
        start = len(sources) - len(second_sources)
        halves = np.eye(len(sources))[:, start:] / 2
        second = AddedInput(second_sources, halves, 1 - halves.sum(1))
        self._table_inputs[second] = lambda tile, inputs: _record_layers(layers[:count], tile, inputs)[start:]
        return [embedded, second, *layers[count:]]

    def _list_input_sources(self) -> Array:
        """Return the feature index of each input unit of the table."""
        numeric = np.arange(self.first_category)
        if len(self.table_spec.shape) == 3:
            return numeric.reshape(self.table_spec.shape).transpose(2, 0, 1).ravel()  # layers are channels-first
        return np.append(numeric, np.arange(self.first_category, self._first_text).repeat(self.network.category_widths))

    def _split_image_layers(self, image_index: int, threads: int | None) -> list[Layer]:
        """Return the layers that follow the features of the image, which is the feature `image_index`."""
        network = self.network
        layers = list(network.trunk.children)
        count = layers.index(network.output_layer)
        for index, layer in enumerate(layers):
            if isinstance(layer, Columns):
                blocks = layer.branch.children if layer.branch else []
                layer.branch = Sequential(self._split_table_layers([child for b in blocks for child in b.children]))
                layer.children = [layer.branch]
                count = index
        if network.blocks[0].name == BACKBONE_NAME:
            count = len(network.blocks[0].children)
        spec = network.input_spec._replace(columns=None)
        shape = layers[count - 1].shape if count else get_input_shape(spec)
        self._image_inputs.append(EmbeddedInput(shape, np.full(math.prod(shape), image_index)))
        self._image_predictor = _build_predictor(network, spec, threads, partial(_record_layers, layers[:count]))
        return [*self._image_inputs, *layers[count:]]

    def _split_text_layer(self) -> list[EmbeddedInput]:
        """Replace the `TextEmbedding`, if there is one, with an `AddedInput` for each text column, and return those."""
        for parent in self.network.trunk.iter_layers():
            for index, layer in enumerate(parent.children):
                if isinstance(layer, TextEmbedding):
                    columns = self._first_text + np.arange(len(self.table_spec.vocabulary_sizes))
                    matrix = np.tile(np.eye(layer.shape[0]), len(columns))
                    added = AddedInput(columns.repeat(layer.shape[0]), matrix, factors=0 if layer.gates else 1)
                    replacement = self._split_gates(layer.gates, added) if layer.gates else added
                    parent.children = [*parent.children[:index], replacement, *parent.children[index + 1 :]]
                    return [added]
        return []

    def _split_gates(self, gates: CategoryGates, text: AddedInput) -> Layer:
        """Return a layer that applies `gates` to `text`, and whose offsets are units of the categorical columns."""
        shape = (len(gates.tables), *gates.shape)
        offsets = EmbeddedInput(shape, np.arange(self.first_category, self._first_text).repeat(gates.shape[0]))
        self._table_inputs[offsets] = lambda tile, _: gates.record_offsets(tile)
        return GatedInput(text, offsets)


def _build_predictor(
    network: Network, spec: InputSpec, threads: int | None, record: RecordValues, pass_count: int = 1
) -> Predictor:
    """Return a predictor of `record` with the weights of `network`, which loads only the dense inputs of `spec`."""
    view = copy(network)
    view.input_spec = spec._replace(vocabulary_sizes=(), has_exposure=False)
    view.trainable_size = 0
    view.trainable_tables = []
    if not spec.cardinalities:
        view.category_widths = ()
        view.embedding_tables = {}
    view.input_shape = get_input_shape(spec._replace(cardinalities=view.category_widths))
    return Predictor(view, threads, record, pass_count)


def _wrap_array(numeric: Array) -> ArrayDataset:
    return ArrayDataset(numeric, np.empty((len(numeric), 0), np.int32), None, None, np.arange(len(numeric)))


def _to_sparse_matrix(tokens: RaggedArray, spec: InputSpec) -> csr_array:
    arrays = tokens.values["weight"].copy(), tokens.values["index"].copy(), tokens.offsets[:: tokens.column_count]
    return csr_array(arrays, (len(tokens), sum(spec.vocabulary_sizes)))


def _record_layers(layers: Sequence[Layer], tile: Tile, inputs: Array) -> Array:
    return Sequential(layers).forward(replace(tile, is_forward_only=True), inputs)[0] if layers else inputs


def _record_expansion(limits: Array, tile: Tile, inputs: Array) -> Array:
    expanded = tile.allocate_buffer(len(inputs))
    tile.record(expand_inputs, inputs, limits.astype(tile.dtype), expanded)
    return expanded


def _record_concatenation(records: Sequence[RecordValues], tile: Tile, inputs: Array) -> Array:
    parts = [record(tile, inputs).reshape(-1, tile.width) for record in records]
    stops = np.cumsum([len(part) for part in parts])
    outputs = tile.allocate_buffer(stops[-1])
    for part, stop in zip(parts, stops, strict=True):
        record_copy(tile, part, outputs[stop - len(part) : stop])
    return outputs


def _record_body(
    body: Layer, layers: Sequence[EmbeddedInput], tile: Tile, embedded: Array
) -> tuple[Array, Backward, Array]:
    """Record `body`, whose `layers` read `embedded`. Return the logits, `backward`, and the gradient that it writes."""
    d_embedded = tile.allocate_buffer(len(embedded))
    boundaries = np.cumsum([len(layer.sources) for layer in layers[:-1]], dtype=int)
    for layer, *buffers in zip(layers, np.split(embedded, boundaries), np.split(d_embedded, boundaries), strict=True):
        layer.bind_buffers(*buffers)
    logits, backward = body.forward(replace(tile, column_inputs=embedded), embedded)
    return logits, backward, d_embedded


def _record_logits(body: Layer, layers: Sequence[EmbeddedInput], tile: Tile, embedded: Array) -> Array:
    return _record_body(body, layers, tile, embedded)[0]


def _record_gradients(body: Layer, layers: Sequence[EmbeddedInput], tile: Tile, inputs: Array) -> Array:
    embedded, d_logits = np.split(inputs, [len(inputs) - body.shape[0]])
    _, backward, d_embedded = _record_body(body, layers, tile, embedded)
    backward(d_logits, tile.allocate_buffer(len(embedded)))  # without that buffer, `Monotone` would skip its basis
    return d_embedded
