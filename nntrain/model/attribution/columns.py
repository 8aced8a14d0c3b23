"""The input columns that receive contributions, and their relation to the encoded features."""

import numpy as np
from scipy.sparse import csr_array

from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.schema import Schema

DEFAULT_IMAGE_NAME = "image"


def has_pixel_columns(schema: Schema) -> bool:
    """Return whether each pixel of an image or signal is a column of the table."""
    return bool(schema.shape and schema.columns and not schema.image_column)


def list_column_names(schema: Schema) -> list[str]:
    """Return the names of the image, of the other input columns and of the exposure, as far as `schema` has them."""
    is_unnamed = not (schema.image_column or schema.columns)
    return list(dict.fromkeys([DEFAULT_IMAGE_NAME, *schema.required_names] if is_unnamed else schema.required_names))


def build_column_fractions(encoder: Encoder) -> csr_array:
    """Return the (features, columns) fraction of each feature's contribution that belongs to each column.

    The features are those of `SplitNetwork`, and the columns those of `list_column_names`. A feature that is computed
    from several columns is divided equally among them.
    """
    schema = encoder.schema
    table_encoder = encoder.table_encoder if schema.has_mixed_inputs else encoder
    feature_columns = table_encoder.feature_column_indices if schema.columns else np.empty(0, int)
    numeric_count = len(feature_columns) - sum(encoder.input_spec.table_spec.cardinalities)
    names = list_column_names(schema)
    sources = [[schema.input_names[index]] for index in feature_columns[:numeric_count]]
    sources += [[column.name] for column in (*schema.categorical_columns, *schema.text_columns)]
    sources.append([schema.exposure.name] if schema.exposure else [])
    sources.append(names[:1] if schema.shape and not has_pixel_columns(schema) else [])

    column_indices = {name: index for index, name in enumerate(names)}
    counts = np.array([len(source) for source in sources])
    features = np.arange(len(sources)).repeat(counts)
    columns = [column_indices[name] for source in sources for name in source]
    return csr_array((1 / counts[features], (features, columns)), (len(sources), len(names)))
