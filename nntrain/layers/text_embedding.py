"""The weights of text columns in a dense layer, as an embedding bag over their sparse n-grams."""

import numpy as np

from nntrain.dataset import Array, InputSpec
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.ops.elementwise import add_scaled, copy_transposed
from nntrain.engine.ops.embedding_bag import BLOCK_SIZE, accumulate_bag_gradient, sum_bags
from nntrain.engine.ops.lookup import clear_touched_rows
from nntrain.layers.base import Backward, Layer, Sequential
from nntrain.layers.category_gates import CategoryGates
from nntrain.layers.dense import Dense
from nntrain.layers.parameters import EmbeddingTable, make_normal_initializer
from nntrain.layers.tile import Tile

INITIAL_STD = 0.001
TYPICAL_TOKEN_COUNT = 200  # in one row, for estimates of the cost


class TextEmbedding(Layer):
    """outputs = inputs + W @ x, where x is the concatenation of the TF-IDF vectors in `Tile.token_bags`.

    After a `Dense` layer, this equals one dense layer on both its inputs and x. Only the columns of W whose n-grams
    occur in a batch are read and updated. In training, each n-gram is dropped with probability `dropout`.
    With `gates`, outputs = inputs + gates(W @ x).
    """

    in_place = True

    def __init__(
        self, name: str, unit_count: int, ngram_count: int, dropout: float, gates: CategoryGates | None
    ) -> None:
        self.gates = gates
        self.children = [gates] if gates else []
        self.shape = (unit_count,)
        self.dropout = dropout
        self.is_stochastic = dropout > 0
        initializer = make_normal_initializer(INITIAL_STD)
        self.table = EmbeddingTable(
            f"{name}.text_weight", (unit_count, ngram_count), "weight", initializer, is_lazy=True
        )
        self.parameters = [self.table]

    @property
    def mac_count(self) -> int:
        return self.shape[0] * min(self.table.entry_count, TYPICAL_TOKEN_COUNT)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        table = tile.get_value(self.table, padded=True).T
        dropout = self.dropout if tile.training else 0.0
        bags = (*tile.token_bags, tile.valid_mask, tile.rng_keys, dropout, np.zeros(BLOCK_SIZE, np.int64))
        sums = allocate_aligned_zeros((tile.width, table.shape[1]), tile.dtype)  # one example per row
        outputs = tile.allocate_buffer(*self.shape)
        tile.record(sum_bags, table, *bags, sums)
        tile.record(copy_transposed, sums, outputs)
        gates_backward = None
        if self.gates:
            outputs, gates_backward = self.gates.forward(tile, outputs)
        tile.record(add_scaled, inputs.ravel(), outputs.ravel(), 1.0, outputs.ravel())

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Record dW = d_outputs @ x^T and d_inputs = d_outputs. The same RNG keys drop the same n-grams."""
            if self.table.trainable:
                d_sums = allocate_aligned_zeros(sums.shape, tile.dtype)
                d_table = tile.get_gradient(self.table, padded=True).T
                touched = (tile.thread, *tile.touched_rows[self.table])
                d_ungated = d_outputs
                if gates_backward:
                    d_ungated = tile.allocate_buffer(*self.shape)
                    gates_backward(d_outputs, d_ungated)
                tile.record(copy_transposed, d_ungated, d_sums)
                tile.record(clear_touched_rows, d_table, tile.accumulate, *touched)
                tile.record(accumulate_bag_gradient, d_sums, *bags, d_table, *touched)
            if d_inputs is not None and d_inputs is not d_outputs:
                tile.record(add_scaled, d_outputs.ravel(), d_outputs.ravel(), 0.0, d_inputs.ravel())  # a copy

        return outputs, backward


def insert_text_embedding(
    block: Sequential, inputs: InputSpec, dropout: float, gate_std: float | None
) -> EmbeddingTable:
    """Insert a `TextEmbedding` after the `Dense` layer with which `block` starts, and return its table."""
    dense, *successors = block.children
    assert isinstance(dense, Dense)
    gates = None
    if gate_std and inputs.cardinalities:
        gates = CategoryGates(block.name, dense.shape[0], inputs.cardinalities, gate_std)
    embedding = TextEmbedding(block.name, dense.shape[0], sum(inputs.vocabulary_sizes), dropout, gates)
    embedding.table.frozen = dense.weight.frozen
    block.children = [dense, embedding, *successors]
    return embedding.table
