"""Reads from the XML of an .xlsx file what calamine does not report: its size, uncalculated formulas, zero padding."""

import re
import zipfile
from pathlib import PurePosixPath
from xml.etree import ElementTree

from nntrain.errors import DataError
from nntrain.io.limits import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES, check_memory
from nntrain.patterns import compile_lazily

EXPORT_HINT = "save the sheet as CSV or Parquet"

_BYTES_PER_CELL = 32
_WORKBOOK_PATH = "xl/workbook.xml"
_STYLES_PATH = "xl/styles.xml"
_ZERO_PADDING_PATTERN = compile_lazily(r"(00+)(?:;@)?")
_CELL_START = rb'<c r="(?P<column>[A-Z]+)(?P<row>\d+)"'
_FORMULA_CELL_PATTERN = compile_lazily(
    _CELL_START + rb"(?P<attributes>[^>]*)><f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v>(?P<value>[^<]*))?"
)


def check_workbook_size(archive: zipfile.ZipFile, origin: str) -> None:
    """Raise a `DataError` if `archive` exceeds `MAX_WORKBOOK_BYTES`, `MAX_SHEET_CELLS` or the memory limit.

    calamine allocates the cell range of each sheet as a dense array.
    """
    byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > MAX_WORKBOOK_BYTES:
        raise DataError(
            f"{origin} decompresses to {byte_count / 1e9:,.1f} GB, "
            f"which exceeds the limit of {MAX_WORKBOOK_BYTES >> 30} GB",
            hint=EXPORT_HINT,
        )
    check_memory(3 * byte_count, f"reading {origin}", EXPORT_HINT)
    hint = f"delete the cells outside the data range, or {EXPORT_HINT}"
    for name in archive.namelist():
        if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
            cell_count = _estimate_cell_count(archive.read(name))
            if cell_count > MAX_SHEET_CELLS:
                raise DataError(
                    f"{origin}: the sheet {name} spans {cell_count:,} cells, "
                    f"which exceeds the limit of {MAX_SHEET_CELLS:,}",
                    hint=hint,
                )
            check_memory(_BYTES_PER_CELL * cell_count, f"reading {origin}", hint)


def _estimate_cell_count(sheet_xml: bytes) -> int:
    """Return the size of the range from A1 to the last row and column in `sheet_xml`, assuming at least 26 columns."""
    column_labels = set(re.findall(rb' r="([A-Z]{2,3})\d', sheet_xml))
    last_label = max(column_labels, key=lambda label: (len(label), label), default=b"Z")
    row_count = max(map(int, re.findall(rb'row r="(\d{1,9})"', sheet_xml)), default=0)
    return _to_column_number(last_label) * row_count


def _to_column_number(label: bytes) -> int:
    """Return the one-based number of the column `label`, such as 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(label)))


def find_uncalculated_cells(archive: zipfile.ZipFile, sheet_name: str) -> list[tuple[int, int]]:
    """Return the zero-based (row, column) of each formula in the sheet `sheet_name` that has no stored result.

    A library that writes formulas stores either no result, or 0 for all of them with a request to recalculate.
    """
    if _WORKBOOK_PATH not in archive.namelist():
        return []
    workbook = ElementTree.fromstring(archive.read(_WORKBOOK_PATH))
    sheet_xml = archive.read(_find_sheet_path(archive, workbook, sheet_name))
    formulas = list(_FORMULA_CELL_PATTERN.finditer(sheet_xml)) if re.search(rb"<f[ >]", sheet_xml) else []
    requests_recalculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    if not (requests_recalculation and all(formula["value"] == b"0" for formula in formulas)):
        # The result of a formula of the type "str" may be an empty string.
        formulas = [formula for formula in formulas if not formula["value"] and b'"str"' not in formula["attributes"]]
    return list(map(_get_position, formulas))


def find_padded_cells(archive: zipfile.ZipFile, sheet_name: str) -> dict[tuple[int, int], int]:
    """Return the digit count, by zero-based (row, column), of each cell of `sheet_name` in a format such as 00000."""
    if not {_WORKBOOK_PATH, _STYLES_PATH} <= set(archive.namelist()):
        return {}
    styles = ElementTree.fromstring(archive.read(_STYLES_PATH))
    digit_counts_by_format = {
        number_format.get("numFmtId"): len(match[1])
        for number_format in styles.iterfind("{*}numFmts/{*}numFmt")
        if (match := _ZERO_PADDING_PATTERN.fullmatch(number_format.get("formatCode", "")))
    }
    digit_counts_by_style = {
        b"%d" % index: digit_count
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if (digit_count := digit_counts_by_format.get(style.get("numFmtId")))
    }
    if not digit_counts_by_style:
        return {}
    workbook = ElementTree.fromstring(archive.read(_WORKBOOK_PATH))
    sheet_xml = archive.read(_find_sheet_path(archive, workbook, sheet_name))
    pattern = _CELL_START + rb'[^>]* s="(?P<style>%s)"' % b"|".join(digit_counts_by_style)
    return {_get_position(cell): digit_counts_by_style[cell["style"]] for cell in re.finditer(pattern, sheet_xml)}


def _get_position(cell: re.Match[bytes]) -> tuple[int, int]:
    return int(cell["row"]) - 1, _to_column_number(cell["column"]) - 1


def _find_sheet_path(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheets = {sheet.get("name"): sheet for sheet in workbook.iterfind(".//{*}sheet")}
    attributes = {key.rpartition("}")[2]: value for key, value in sheets[sheet_name].items()}  # without namespaces
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.attrib["Target"] for element in relationships}
    return str(PurePosixPath("/xl", targets[attributes["id"]])).removeprefix("/")
