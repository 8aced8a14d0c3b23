"""Reads a date column of a table as `Timestamps`, and determines the date order and century of its text."""

from typing import NamedTuple

from nntrain.errors import DataError
from nntrain.io import dates
from nntrain.io.cells import TextColumn
from nntrain.preprocessing.dates.centuries import infer_century_start
from nntrain.preprocessing.dates.text import DateText
from nntrain.preprocessing.dates.timestamps import Timestamps
from nntrain.preprocessing.parser import ColumnParser


class DateFormat(NamedTuple):
    """The `data.date_order` and `data.century_start` of one column. None means that its cells do not determine one."""

    order: str | None = None
    century_start: int | None = None


def parse_timestamps(
    parser: ColumnParser, name: str, fitted: DateFormat, is_time_of_day: bool
) -> tuple[Timestamps, DateFormat]:
    """Return the column `name` of `parser.table` and its format. `fitted` is the format of the training column."""
    cells = parser.table.columns[name]
    century_start = parser.options.century_start or fitted.century_start
    if not isinstance(cells, TextColumn) and cells.dtype.kind in "Mm":
        return Timestamps.from_datetime64(cells), DateFormat(parser.options.date_order, century_start)
    text = parser.get_date_text(name, is_time_of_day)
    if text.iso_timestamps:
        return text.iso_timestamps, DateFormat(parser.options.date_order, century_start)
    order = _select_order(parser, name, text, fitted.order)
    parsed_order = order or dates.DAY_FIRST
    _check_dates(parser, name, text, parsed_order, century_start or dates.POSIX_CENTURY_START)
    century_start = century_start or _select_century_start(parser, name, text, parsed_order)
    timestamps = text.parse_timestamps(parsed_order, century_start or dates.POSIX_CENTURY_START)
    return timestamps, DateFormat(order, century_start)


def _select_order(parser: ColumnParser, name: str, text: DateText, fitted_order: str | None) -> str | None:
    """Return the date order of `text`, the column `name`, or None if it has no effect."""
    configured_order = parser.options.date_order
    if configured_order and (configured_order != dates.YEAR_FIRST or text.short_dates):
        return configured_order
    if fitted_order == dates.YEAR_FIRST and text.short_dates:
        return fitted_order
    if name in parser.date_orders:
        return parser.date_orders[name]
    if not parser.is_fitted and text.may_be_year_first:
        reason = "may start or end with its year; set data.date_order to year_first, day_first or month_first"
        raise parser.table.make_cell_error(name, text.find_first_row(text.short_dates[0]), reason)
    if not text.swappable_dates:
        return None
    if len(text.candidate_orders) < 2:
        return min((dates.DAY_FIRST, dates.MONTH_FIRST), key=lambda order: len(text.find_invalid_dates(order)))
    order = fitted_order if fitted_order in text.candidate_orders else _find_table_order(parser)
    if order is None:
        reason = "has an ambiguous order of day and month; set data.date_order to day_first or month_first"
        raise parser.table.make_cell_error(name, text.find_first_row(text.swappable_dates[0]), reason)
    return order


def _find_table_order(parser: ColumnParser) -> str | None:
    """Return the order of the table's date columns that are valid in only one order, or None unless they agree."""
    candidates = [
        parser.get_date_text(name).candidate_orders
        for name, cells in parser.table.columns.items()
        if isinstance(cells, TextColumn) and all(map(dates.is_date_string, parser.sample_cells(cells)))
    ]
    orders = {orders[0] for orders in candidates if len(orders) == 1}
    return orders.pop() if len(orders) == 1 else None


def _check_dates(parser: ColumnParser, name: str, text: DateText, order: str, century_start: int) -> None:
    if invalid_dates := text.find_invalid_dates(order, century_start):
        raise _make_invalid_date_error(parser, name, text, invalid_dates[0])


def _make_invalid_date_error(parser: ColumnParser, name: str, text: DateText, date_text: str) -> DataError:
    if text.is_time_of_day:
        reason = "is not a time of day; use the format 13:45, or add the value to data.missing"
    else:
        reason = "is not a date in the format of this column; use the format 2024-01-31 13:45, "
        reason += "or add the value to data.missing"
        orders = (dates.DAY_FIRST, dates.MONTH_FIRST, dates.YEAR_FIRST)
        if valid_order := next((order for order in orders if not text.find_invalid_dates(order)), None):
            reason += f", or if the whole column is {valid_order}, set data.date_order to {valid_order}"
    return parser.table.make_cell_error(name, text.find_first_row(date_text), reason)


def _select_century_start(parser: ColumnParser, name: str, text: DateText, order: str) -> int | None:
    """Return the start of the window for the two-digit years of `text`, or None if it has none."""
    years = text.find_years(order)
    example = next((date_text for year, date_text in years.items() if len(year) == 2), None)
    if example is None:
        return None
    # At prediction, an inferred window would depend on the other rows of the batch.
    century_start = None if parser.is_fitted else infer_century_start(years, name)
    if century_start is None:
        reason = (
            "has a two-digit year whose century is ambiguous; set data.century_start to the first year of the "
            "100 years that contain the dates, such as 1930 for 1930 to 2029"
        )
        raise parser.table.make_cell_error(name, text.find_first_row(example), reason)
    _check_dates(parser, name, text, order, century_start)
    return century_start
