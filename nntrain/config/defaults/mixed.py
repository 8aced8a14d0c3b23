"""The default layers for the table columns beside an image."""

from nntrain.config.defaults.tables import choose_table_defaults
from nntrain.config.defaults.text import NGRAM_DROPOUT
from nntrain.dataset import InputSpec
from nntrain.stored_format import Settings

UNITS = 64
# A backbone has so many features that a head would memorize the rows by them before it learns from the columns.
IMAGE_VARIANCE = 1.0  # the total of those features, as for one column
IMAGE_DROPOUT = 0.5
HEAD_LEARNING_RATE = 5e-3  # as for tables


def choose_column_layers(columns: InputSpec, row_count: int) -> list[Settings]:
    """Return the layers that follow the image layers, for `row_count` rows of the `columns`.

    The columns get the input layers and the first dense layer of the default for tables. A second dense layer learns
    their interactions with the image.
    """
    table_defaults = choose_table_defaults(columns, row_count, has_optimizer_type=True, use_ensemble=False)
    table_layers = table_defaults["model"]["layers"]
    dense_index = [layer["type"] for layer in table_layers].index("dense")
    branch = [*table_layers[:dense_index], table_layers[dense_index] | {"units": UNITS, "dropout": 0.0}]
    return [{"type": "columns", "layers": branch}, {"type": "dense", "units": 2 * UNITS, "activation": "swish"}]


def choose_backbone_head(columns: InputSpec, row_count: int) -> Settings:
    """Return the `model` settings that join the features of a backbone with `row_count` rows of the `columns`."""
    layers = [{"type": "dropout", "rate": IMAGE_DROPOUT}, *choose_column_layers(columns, row_count)]
    return {"layers": layers, "ngram_dropout": NGRAM_DROPOUT if columns.vocabulary_sizes else 0.0}
