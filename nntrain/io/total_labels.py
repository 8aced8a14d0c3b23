"""The labels of total rows, such as "Subtotal", "north Total" or "Average", and the statistic that each one names."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from nntrain.dataset import Array
from nntrain.io.arrow import iter_string_bytes, to_numpy
from nntrain.io.cells import TextColumn, normalize_cell

_MAX_LABEL_BYTES = 80
_MIN_FILTERED_CELL_COUNT = 100  # fewer cells are parsed in less time than Arrow takes to compile the pattern

# Regular expressions in the syntax that `re` and Arrow share. The words are those of spreadsheets in each locale.
_WORDS_BY_STATISTIC = {
    "sum": (
        "totals? totale totali totaux totaal totalt totales totais subtotals? subtotale subtotaal eindtotaal sum sums "
        "somme somma soma suma summa summe zwischensumme gesamtsumme gesamt insgesamt ergebnis gesamtergebnis "
        "teilergebnis delsumma totalsumma delsum subtotalt hovedtotal i.?alt yhteensä välisumma kaikki razem ogółem "
        "celkem součet mezisoučet spolu összesen összeg végösszeg részösszeg toplam.? ukupno skupaj kokku jumlah "
        "tổng итого? всего сумма всього разом общо σύνολο المجموع الإجمالي कुल"
    ),
    "all": "all overall combined alle tous todos",
    "mean": (
        "average avg mean mittelwert durchschnitt moyenne promedio media média gemiddelde medel keskiarvo średnia "
        "průměr átlag ortalama среднее"
    ),
    "median": "median",
    "min": "min minimum",
    "max": "max maximum",
    "count": "count anzahl",
    "std": "std stdev stddev sd deviation",
}
# The words of scripts that have no spaces between words.
_UNSPACED_WORDS_BY_STATISTIC = {
    "sum": "合計 合计 小計 小计 総計 總計 总计 集計 汇总 합계 소계 총계 요약 รวม",
    "mean": "平均 평균",
}
_ARROW_FILTER_PATTERN = (
    f"(?i)(?:^|[^a-z])(?:{' '.join(_WORDS_BY_STATISTIC.values())})(?:$|[^a-z]) "
    + " ".join(_UNSPACED_WORDS_BY_STATISTIC.values())
).replace(" ", "|")
_LAST_NUMERIC_BYTE = ord(":")  # digits, signs, separators and currency symbols in ASCII are at or below this


class TotalLabel(NamedTuple):
    """The `text` of a label, the `statistic` that it names, and the `template` "* total" for "north Total"."""

    text: str
    statistic: str
    template: str


@cache
def _compile_word_patterns() -> list[tuple[str, re.Pattern[str]]]:
    spaced = {name: rf"(?<![^\W_])(?:{words})(?![^\W_])" for name, words in _WORDS_BY_STATISTIC.items()}
    patterns = [*spaced.items(), *_UNSPACED_WORDS_BY_STATISTIC.items()]
    return [(statistic, re.compile(pattern.replace(" ", "|"))) for statistic, pattern in patterns]


def parse_total_label(cell: str) -> TotalLabel | None:
    """Return the label in `cell`, or None if `cell` contains no word for a statistic."""
    text = normalize_cell(cell).lower()
    for statistic, pattern in _compile_word_patterns():
        if match := pattern.search(text):
            prefix = "* " if match.start() else ""
            suffix = " *" if match.end() < len(text) else ""
            return TotalLabel(text, statistic, f"{prefix}{match[0]}{suffix}")
    return None


def find_total_labels(cells: TextColumn) -> tuple[Array, list[TotalLabel]]:
    """Return the indices of the rows of `cells` that contain a label, and the label of each."""
    if all(codes.max() <= _LAST_NUMERIC_BYTE for codes in iter_string_bytes(cells.arrow)):
        return np.empty(0, np.intp), []
    unique_cells, codes = cells.dictionary
    is_candidate = to_numpy(pc.binary_length(unique_cells.arrow.cast("string")), np.int32) <= _MAX_LABEL_BYTES
    if len(unique_cells) >= _MIN_FILTERED_CELL_COUNT:
        is_candidate &= to_numpy(pc.match_substring_regex(unique_cells.arrow, _ARROW_FILTER_PATTERN), bool)
    candidate_codes = np.flatnonzero(is_candidate)
    parsed_labels = map(parse_total_label, unique_cells[candidate_codes].tolist())
    label_by_code = {code: label for code, label in zip(candidate_codes.tolist(), parsed_labels, strict=True) if label}
    row_indices = np.flatnonzero(np.isin(codes, list(label_by_code)))
    return row_indices, [label_by_code[code] for code in codes[row_indices].tolist()]
