"""Selects the type of a training column from the registry, and parses the column with that type."""

from nntrain.errors import DataError
from nntrain.io.cells import EncodedLabels
from nntrain.io.dates import is_date_string
from nntrain.io.limits import MAX_CATEGORIES
from nntrain.io.table import quote_text
from nntrain.preprocessing.column_types.base import Column, ParsedColumn
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.column_types.registry import COLUMN_TYPES, get_column_type
from nntrain.preprocessing.digit_strings import is_unparsed_quantity
from nntrain.preprocessing.parser import ColumnParser


def infer_column(parser: ColumnParser, name: str) -> Column:
    """Return the column `name` as the first of `COLUMN_TYPES` whose `infer_from_cells` does not return None.

    Quantities that no type parses are not categories. They get a type whose parser reports the invalid cell.
    """
    column = next(column for column_type in COLUMN_TYPES if (column := column_type.infer_from_cells(parser, name)))
    if type(column) is not CategoryColumn or _is_declared_category(parser, name):
        return column
    if not is_unparsed_quantity(parser, name):
        return column
    sample = parser.sample_cells(parser.get_text(name))
    date_count = sum(is_date_string(cell) and not cell.isdigit() for cell in sample)
    return DateColumn(name) if 2 * date_count > len(sample) else NumberColumn(name)


def _is_declared_category(parser: ColumnParser, name: str) -> bool:
    return parser.table.declared_types.get(name) == CategoryColumn.kind


def parse_training_column(parser: ColumnParser, name: str, kind: str | None = None) -> ParsedColumn:
    """Parse the column `name` as the type `kind`, or as the inferred type if `kind` is None."""
    if kind is None:
        column = infer_input_column(parser, name)
    else:
        column_type = get_column_type(kind)
        column = column_type.infer_from_cells(parser, name) or column_type(name)
    parsed = column.parse_training_values(parser, is_explicit=kind is not None)
    if column.is_categorical and isinstance(parsed.values, EncodedLabels):
        check_category_count(parser.table.origin, name, len(parsed.values.names))
    return parsed


def infer_input_column(parser: ColumnParser, name: str) -> Column:
    """Return `infer_column`, unless another type overrides it for an input, as for zip codes."""
    inferred = infer_column(parser, name)
    for column_type in COLUMN_TYPES:
        if column_type.should_override(parser, inferred):
            return column_type(name)
    return inferred


def check_category_count(origin: str, name: str, category_count: int) -> None:
    if category_count > MAX_CATEGORIES:
        raise DataError(
            f"{origin}: column {quote_text(name)} has {category_count:,} distinct values, which exceeds the limit of "
            f"{MAX_CATEGORIES:,} categories",
            hint="merge the rare categories, or add the column to data.ignore",
        )
