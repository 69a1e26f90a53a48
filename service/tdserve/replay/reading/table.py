"""A file's data rows as text, and how the file spells its numbers and dates."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from tdserve.replay.problems import Notes, quoted, refusal
from tdserve.replay.reading.layout import HEAD_LINES, find_layout, is_value
from tdserve.replay.reading.numbers import is_missing, readings
from tdserve.replay.reading.times import day_and_month

CHUNK_ROWS, CHUNK_CELLS = 4096, 2**18
Columns = Sequence[Sequence[str]]
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|average|mean|min(imum)?|max(imum)?|count):?", re.I)


@dataclass(frozen=True)
class Spelling:
    """What the user says of the file. What they leave out is worked out from the file."""

    encoding: str | None = None
    separator: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None


class Table:
    def __init__(self, path: Path, targets: Sequence[str], spelling: Spelling) -> None:
        if path.exists() and not path.is_file():
            raise refusal(f"{path} is not a regular file; save the log to one first")
        self.path = path
        with path.open("rb") as raw:
            self._encoding = spelling.encoding or json.detect_encoding(raw.read(4))  # UTF-8, or as a mark says
        self._mark = {"point": ".", "comma": ",", None: None}[spelling.decimal]
        self._day_first = None if spelling.dates is None else spelling.dates == "day-first"
        self.bytes_read = 0
        with self._open() as file:
            self.layout = find_layout(list(islice(file, HEAD_LINES)), targets, spelling.separator)

    def chunks(self, notes: Notes) -> Iterator[tuple[list[int], Columns]]:
        """The data rows, a bounded number at a time: the lines on which they start, and each column's cells."""
        width, preamble = len(self.layout.names), self.layout.preamble
        size = max(1, min(CHUNK_ROWS, CHUNK_CELLS // width))
        lines: list[int] = []
        rows: list[list[str]] = []
        with self._open() as file:
            for line, cells in self._rows(file):
                plain = len(cells) == width and cells[0][:1].isdigit() and cells not in preamble
                if not plain and not self._is_data(cells, line, notes):
                    continue
                lines.append(line)
                rows.append(cells if plain else self._fitted(cells, line))
                if len(rows) == size:
                    self.bytes_read = file.buffer.tell()
                    yield lines, list(zip(*rows, strict=True))
                    lines, rows = [], []
            self.bytes_read = file.buffer.tell()
        if rows:
            yield lines, list(zip(*rows, strict=True))

    def decimal_mark(self) -> str:
        """The mark of the first number that can be read in only one way."""
        if self._mark is None:
            self._mark = self._find_decimal_mark()
        return self._mark

    def day_first(self) -> bool:
        """The order of the first date that can be read in only one way."""
        if self._day_first is None:
            self._day_first = self._find_date_order()
        return self._day_first

    def _find_decimal_mark(self) -> str:
        doubtful = None
        for line, cell in self._value_cells():
            options = readings(cell) if "," in cell or "." in cell else {}
            if len(options) == 1:
                return next(iter(options))
            # Only a file with semicolons is likely to come from where a point groups thousands.
            if options and ("," in cell or self.layout.separator == ";"):
                doubtful = doubtful or (line, cell, sorted(options.values()))
        if doubtful is None:
            return "."
        line, cell, (small, large) = doubtful
        raise refusal(f"{quoted(cell)} may be {small:g} or {large:g}; add --decimal point or --decimal comma", line)

    def _find_date_order(self) -> bool:
        doubtful: dict[tuple[int, int], tuple[int, str]] = {}
        for line, cell in self._value_cells():
            if parts := day_and_month(cell):
                if max(parts) > 12:
                    return parts[0] > 12
                doubtful.setdefault(parts, (line, cell))
        if len(doubtful) < 2:  # within one day the order changes no prediction
            return True
        line, cell = next(iter(doubtful.values()))
        raise refusal(
            f"{quoted(cell)} may start with the day or the month; add --dates day-first or --dates month-first", line
        )

    def _value_cells(self) -> Iterator[tuple[int, str]]:
        columns = sorted({*self.layout.value_columns, *self.layout.targets})
        with self._open() as file:
            for line, cells in self._rows(file):
                yield from ((line, cells[at]) for at in columns if at < len(cells))

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        encoding = "utf-8-sig" if self._encoding.lower() in ("utf-8", "utf8") else self._encoding
        try:
            file = self.path.open(encoding=encoding, newline="")
        except LookupError:
            raise refusal(f"--encoding: no text encoding is named {quoted(encoding)}") from None
        with file:
            try:
                yield file
            except UnicodeError:
                raise refusal(
                    f"{self.path} is not {self._encoding} text; save it as CSV UTF-8,"
                    " or name its encoding, such as --encoding cp1252"
                ) from None

    def _rows(self, file: TextIO) -> Iterator[tuple[int, list[str]]]:
        line = first = self.layout.first_row.line
        reader = csv.reader(
            islice(file, first - 1, None), delimiter=self.layout.separator, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            raise refusal(f"cannot split this row into cells ({error}); look for a stray quote", line) from None

    def _is_data(self, cells: list[str], line: int, notes: Notes) -> bool:
        """False for blank rows, and for the comments, repeated headers and totals that stand among the data."""
        first = cells[0].strip() if cells else ""
        if first[:1] in "+-." and first[1:2].isdigit():
            return True
        stripped = [cell.strip() for cell in cells]
        if not any(stripped):
            return False
        if all(map(is_missing, stripped)):
            return True
        starts_with_value = self.layout.value_columns[:1] == [0]
        if (
            stripped in self.layout.preamble
            or (starts_with_value and first.startswith("#") and not is_missing(first))
            or (starts_with_value and _TOTAL.fullmatch(first))
            or (len(self.layout.names) > 1 and not any(stripped[1:]) and self._is_remark(stripped))
        ):
            notes.add("Skipped a row that is not data", line)
            return False
        return True

    def _is_remark(self, cells: list[str]) -> bool:
        """Whether a row with nothing after its first cell is a note, rather than a row with missing values."""
        return not is_value(cells[0]) and (len(cells) == 1 or self.layout.value_columns[:1] == [0])

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        width = len(self.layout.names)
        if "".join(cells[width:]).strip():
            raise refusal(
                f"{len(cells)} cells in a table of {width} columns; quote any cell that contains"
                f" {self.layout.separator!r}, or name the right --separator",
                line,
            )
        return cells[:width] + [""] * (width - len(cells))
