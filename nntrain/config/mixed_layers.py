"""Builds the hidden layers of a network whose inputs are an image and other table columns."""

from nntrain.config.layers import ColumnsSpec, LayerSpec, build_layers
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.layers.base import Sequential, Shape
from nntrain.layers.columns import Columns
from nntrain.network.network import get_input_shape


def build_mixed_layers(
    specs: list[LayerSpec], image_shape: Shape, inputs: InputSpec | None, columns: InputSpec
) -> list[Sequential]:
    """Return the blocks of `specs`, which start on an image of `image_shape`. `inputs` is as in `build_layers`.

    Without a `columns` layer, one named "columns" precedes the first dense layer, or else the output layer.
    """
    types = [spec.type for spec in specs]
    index = types.index("columns") if "columns" in types else [*types, "dense"].index("dense")
    blocks = build_layers(specs[:index], "", image_shape, inputs)
    image_shape = blocks[-1].shape if blocks else image_shape
    if index < len(specs) and isinstance(spec := specs[index], ColumnsSpec):
        try:
            blocks.append(_build_columns_block(spec, f"layers.{index}", image_shape, columns))
        except ConfigError as error:
            raise error.prefix_key("layers", index) from None
        index += 1
    else:
        blocks.append(_build_columns_block(ColumnsSpec(type="columns"), "columns", image_shape, columns))
    return blocks + build_layers(specs[index:], "", blocks[-1].shape, first_index=index)


def _build_columns_block(spec: ColumnsSpec, name: str, image_shape: Shape, columns: InputSpec) -> Sequential:
    if any(getattr(layer, "target_encoding", None) for layer in spec.layers):
        raise ConfigError("`target_encoding` does not support a table with an image column", hint="remove it")
    column_shape = get_input_shape(columns)
    blocks = build_layers(spec.layers, f"{name}.", column_shape, columns)
    layer = Columns(image_shape, column_shape[0], Sequential(blocks) if blocks else None)
    return Sequential([layer], name, spec.format_title())
