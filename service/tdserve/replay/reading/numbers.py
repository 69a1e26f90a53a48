"""Numbers as spreadsheets and loggers spell them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import nan

import numpy as np

from tdserve.learning.signals.screening.codes import OVERLOAD
from tdserve_client.batch import Floats

_FLAGS = {"on": 1.0, "off": 0.0, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = re.compile(r"|[-\u2013\u2014?.*]+|n\.?/?a\.?|[-+]?(nan|inf|infinity)|null|none|missing|#n/a|#\S+[!?]", re.I)
_DECORATION = re.compile(r"[$€£¥%]|°[CF]?$|(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_SPELLINGS = {
    mark: re.compile(rf"[-+]?(([1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}|\d+)([{mark}]\d*)?|[{mark}]\d+)"
                     r"([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}  # fmt: skip


def is_missing(cell: str) -> bool:
    """Whether the cell is empty or a usual way to write "no value"."""
    return _MISSING.fullmatch(cell.strip()) is not None


def is_flag(cell: str) -> bool:
    return cell.strip().lower() in _FLAGS


def readings(cell: str) -> dict[str, float]:
    """The cell's number under each decimal mark that it fits: "1,234" has two, "1,5" one and a word none."""
    text = _DECORATION.sub("", unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()).strip()
    return {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def read_numbers(cells: Sequence[str], decimal_mark: Callable[[], str]) -> Floats:
    """A column's numbers, with NaN for every other cell. `decimal_mark` is asked only if it could matter."""
    numbers = _plain_numbers(cells, decimal_mark)
    if numbers is None:
        by_cell = {cell: _number(cell, decimal_mark) for cell in set(cells)}
        numbers = np.array([by_cell[cell] for cell in cells])
    return np.where(np.abs(numbers) < OVERLOAD, numbers, nan)


class ColumnReader:
    """Reads one column, chunk after chunk: its numbers, and flags such as ON and OFF as 1 and 0.

    Once the column has held any other number, "off" is a gauge's way to say "no reading", and is missing.
    """

    def __init__(self, decimal_mark: Callable[[], str]) -> None:
        self._decimal_mark = decimal_mark
        self._is_gauge = False

    def __call__(self, cells: Sequence[str]) -> Floats:
        numbers = read_numbers(cells, self._decimal_mark)
        if not self._is_gauge:
            gaps = np.isnan(numbers)
            gauge = np.logical_or.accumulate(~gaps & (numbers != 0) & (numbers != 1))
            rows = np.flatnonzero(gaps & ~gauge)
            numbers[rows] = [_FLAGS.get(cells[row].strip().lower(), nan) for row in rows.tolist()]
            self._is_gauge = bool(gauge[-1])
        return numbers


def _plain_numbers(cells: Sequence[str], decimal_mark: Callable[[], str]) -> Floats | None:
    """The quick way, for a column of nothing but blanks and numbers without grouping."""
    text = "".join(cells)
    if "_" in text:  # Python would read 1_2 as twelve
        return None
    with suppress(ValueError):
        if "," in text:
            cells = [cell.replace(",", ".") for cell in cells]
        numbers = np.array([cell or "nan" for cell in cells] if "" in cells else cells, dtype=np.float64)
        if all(mark == decimal_mark() for mark in ".," if mark in text):
            return numbers
    return None


def _number(cell: str, decimal_mark: Callable[[], str]) -> float:
    options = readings(cell)
    if len(set(options.values())) > 1:
        return options[decimal_mark()]
    return next(iter(options.values()), nan)
