"""Input size limits, which are checked before allocation to prevent memory exhaustion."""

from nntrain.errors import DataError
from nntrain.resources import get_memory_limit

MAX_COLUMNS = 100_000
MAX_CATEGORIES = 100_000
DEFAULT_MAX_NGRAMS = 30_000  # in the vocabulary of one text column
MAX_CLASSES = 10_000
MAX_ROW_BYTES = 16 << 20
MAX_ROW_VALUES = 1 << 24
MAX_WORKBOOK_BYTES = 1 << 30
MAX_SHEET_CELLS = 100_000_000

_TEXT_MEMORY_FACTOR = 3  # the raw text, the string cells and the parsed values
_MIN_CHECKED_BYTES = 1 << 24  # smaller allocations are accepted without querying the memory limit


def should_load_into_memory(byte_count: int) -> bool:
    """Return whether `byte_count` is within a fifth of the memory limit, which reserves memory for training."""
    return byte_count < _MIN_CHECKED_BYTES or byte_count <= get_memory_limit() // 5


def check_memory(byte_count: int, subject: str, hint: str) -> None:
    """Raise a `DataError` that names `subject` and ends with `hint` if `byte_count` exceeds half the memory limit."""
    if byte_count < _MIN_CHECKED_BYTES:
        return
    memory_limit = get_memory_limit()
    if byte_count > memory_limit // 2:
        raise DataError(
            f"{subject} requires {byte_count / 1e9:,.2f} GB, "
            f"which exceeds half of the {memory_limit / 1e9:,.1f} GB memory limit",
            hint=hint,
        )


def check_text_memory(text_bytes: int, origin: str) -> None:
    """Raise a `DataError` if the `text_bytes` of delimited text in the file `origin` cannot be parsed in memory."""
    hint = "save the data as Parquet or .h5, which are streamed"
    check_memory(_TEXT_MEMORY_FACTOR * text_bytes, f"reading {origin}", hint)


def check_column_count(column_count: int, origin: str) -> None:
    if column_count > MAX_COLUMNS:
        raise DataError(
            f"{origin}: {column_count:,} columns exceed the limit of {MAX_COLUMNS:,}", hint="remove unused columns"
        )
