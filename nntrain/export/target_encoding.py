"""Translates the lookups of a `TargetEncoding` layer to ONNX, which has no operator for a search."""

import numpy as np

from nntrain.dataset import Array
from nntrain.export.graph import Value, concatenate_values
from nntrain.layers.target_encoding import CODE_BITS, TargetEncoding


def build_target_encoding(layer: TargetEncoding, inputs: Value, category_codes: Value | None) -> Value:
    """Return the (N, features) statistics that `layer` appends to `inputs`, given the (N, columns) `category_codes`."""
    edges, edge_offsets, keys, key_offsets, statistics = layer.buffers.values()
    by_column = []
    for position, (index, is_numeric) in enumerate(layer.columns):
        if is_numeric:
            values = inputs.gather([index]).cast(np.float64)
            by_column.append(_count_at_most(edges, edge_offsets[position : position + 2], values))
        else:
            assert category_codes
            by_column.append(category_codes.gather([index]))
    codes = concatenate_values(by_column) + 1
    row_keys = codes.gather(layer.pairs[:, 0]) * (1 << CODE_BITS) + codes.gather(layer.pairs[:, 1])
    rows = (_count_at_most(keys, key_offsets, row_keys) - 1).apply_operator("Max", 0) + key_offsets[:-1]
    is_found = _look_up(keys, rows).apply_predicate("Equal", row_keys).cast(inputs.dtype).unsqueeze(2)
    return (_look_up(statistics.astype(inputs.dtype), rows) * is_found).reshape_rows(len(layer.pairs) * layer.width)


def _count_at_most(ascending: Array, offsets: Array, values: Value) -> Value:
    """Count the elements of ascending[offsets[k]:offsets[k + 1]] that are at most values[:, k].

    This is a binary search with a fixed number of steps, each of which decides one bit of the count.
    """
    table = values.graph.add_constant(ascending, ascending.dtype)
    lengths = np.diff(offsets)
    counts = values.apply_predicate("Less", values).cast(np.int64)  # zeros
    for bit in reversed(range(int(lengths.max()).bit_length())):
        extended = (counts + (1 << bit)).apply_operator("Min", lengths)
        last_elements = values.graph.add_node("Gather", [table, extended + (offsets[:-1] - 1)], table.dtype, {})
        counts = counts.masked_fill(last_elements.apply_predicate("LessOrEqual", values), extended)
    return counts


def _look_up(table: Array, rows: Value) -> Value:
    return rows.graph.add_node("Gather", [rows.graph.add_constant(table, table.dtype), rows], table.dtype, {})
