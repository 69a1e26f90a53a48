"""Finding the table in a file: its separator, its header, its first data row and the targets' columns."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tdserve.replay.problems import listed, quoted, refusal
from tdserve.replay.reading.numbers import is_flag, is_missing, readings
from tdserve.replay.reading.times import is_time

HEAD_LINES = 200
# Commas and spaces come last because they also occur inside numbers and dates.
SEPARATORS = "\t;|, "
ONE_COLUMN = "\x1f"  # a separator that no log contains


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # one for each column; empty where the file gives none
    targets: list[int]
    preamble: list[list[str]]  # the rows above the data
    first_row: Row
    sample: list[list[str]]  # the first rows of data that are whole
    value_columns: list[int]  # those that mostly hold numbers or times

    def label(self, column: int) -> str:
        return quoted(self.names[column]) if self.names[column] else f"column {column + 1}"


def is_value(cell: str) -> bool:
    return bool(readings(cell)) or is_time(cell)


def find_layout(head: list[str], targets: Sequence[str], separator: str | None) -> Layout:
    """Lay out a file from its first lines."""
    target = next((name for name in targets if not is_value(name)), targets[0])  # a name helps to find the header
    separator = separator or _find_separator(head, target)
    rows = _split(head, separator)
    if not rows:
        raise refusal("the file is empty")
    body = [row.cells for row in rows[len(rows) // 2 :] if _has_reading(row.cells)]
    if not body:
        raise refusal(f"found no rows of numbers up to line {len(head)}; is this a CSV file with data in it?")
    width = Counter(map(len, body)).most_common(1)[0][0]
    value_columns = _value_columns(body, width)

    start = _find_start(rows, target, value_columns)
    preamble = [row.cells for row in rows[:start]]
    filled = [at for at, cell in enumerate(rows[start].cells) if cell]
    names = _find_names(preamble, target, filled) or [""] * width
    if len(names) == width - 1 == filled[-1] and head[rows[start].line - 1].startswith(f'"{rows[start].cells[0]}"'):
        names = ["", *names]  # R quotes its row names and gives them no heading
    columns = list(dict.fromkeys(find_column(names, name, "--target") for name in targets))
    sample = [row.cells for row in rows[start:] if len(row.cells) >= len(names) and _has_reading(row.cells)]
    return Layout(separator, names, columns, preamble, rows[start], sample, value_columns)


def find_column(names: list[str], wanted: str, option: str) -> int:
    """The column that the user means by a name in any letter case, a position from 1, or the start of one name."""
    matches = [at for at, name in enumerate(names) if name and name == wanted] or _matches(names, wanted)
    if len(matches) > 1:
        positions = " and ".join(str(at + 1) for at in matches[:2])
        raise refusal(f"columns {positions} are both named {quoted(wanted)}; give {option} a position")
    if matches:
        return matches[0]
    if wanted.isdecimal() and len(wanted) < 10 and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    start = _folded(wanted)
    starting = [
        at for at, name in enumerate(names) if start and not is_value(start) and _folded(name).startswith(start)
    ]
    whole_words = [at for at in starting if not _folded(names[at])[len(start)].isalnum()]
    if len(whole_words or starting) == 1:
        return (whole_words or starting)[0]
    if starting:
        choices = listed([f"{at + 1} for {quoted(names[at])}" for at in starting])
        raise refusal(f"several columns start with {quoted(wanted)}; give {option} more of a name, or {choices}")
    positions = f"a position from 1 to {len(names)}"
    if not any(names):
        raise refusal(f"no column {quoted(wanted)}: the file has no header, so give {option} {positions}")
    choices = listed([quoted(name) for name in names if name])
    raise refusal(f"no column {quoted(wanted)}; give {option} one of {choices} or {positions}")


def _split(head: list[str], separator: str) -> list[Row]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if separator == " " and cells[:1] == ["#"]:  # a comment mark, not a column
                del cells[0]
            if "".join(cells).strip():
                rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error:  # a cell too long for the reader: this is not the separator, or reading will name the line
        pass
    return rows


def _find_separator(head: list[str], target: str) -> str:
    """The first that cuts most rows into cells with a value among them."""
    for separator in SEPARATORS:
        rows = [row.cells for row in _split(head, separator)]
        body = rows[len(rows) // 2 :]
        cut = sum(len(cells) > 1 and _has_reading(cells) for cells in body)
        if cut and 2 * cut >= len(body):
            # One column of decimal commas or of timestamps only seems to be cut.
            whole = [separator.join(cells) for cells in body]
            lone_name = any(len(cells) == 1 and _is_header(cells, target) for cells in rows)
            uncut = all(map(is_time, whole)) if separator == " " else lone_name and all(map(readings, whole))
            return ONE_COLUMN if uncut else separator
    return ONE_COLUMN


def _value_columns(body: list[list[str]], width: int) -> list[int]:
    columns = zip(*(cells for cells in body if len(cells) == width), strict=True)
    return [at for at, cells in enumerate(columns) if sum(map(is_value, cells)) > sum(map(_is_label, cells))]


def _has_reading(cells: list[str]) -> bool:
    """Flags count here but not in `is_value`, since "No" and "On" are headings too."""
    return any(map(is_value, cells)) or all(map(is_flag, cells))


def _is_label(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)


def _is_header(cells: list[str], target: str) -> bool:
    return not is_value(target) and bool(_matches(cells, target)) and not any(map(is_time, cells))


def _find_start(rows: list[Row], target: str, value_columns: list[int]) -> int:
    """The first data row. Titles and export details may hold numbers too, so a header is the surest guide."""
    headers = [at for at, row in enumerate(rows) if _is_header(row.cells, target)]
    header = max(headers, key=lambda at: sum(map(bool, rows[at].cells)), default=-1)
    for at in range(header + 1, len(rows)):
        cells = rows[at].cells
        if _is_data(cells, value_columns) or (headers and len(cells) > 1 and any(map(is_value, cells))):
            return at
        if not value_columns and _has_reading(cells):  # a log of nothing but flags
            return at
    raise refusal("found no rows of numbers below this one", rows[max(header, 0)].line)


def _is_data(cells: list[str], value_columns: list[int]) -> bool:
    """Whether the row starts with a value where the table does, or else with no word and mostly values."""
    expected = [cells[at] for at in value_columns if at < len(cells) and cells[at]]
    if not expected or 2 * len(cells) <= value_columns[-1] + 1:
        return False
    if set(expected) == {"-"}:  # a row of units, where there are none
        return False
    if _is_label(expected[0]) and not any(map(str.isdigit, expected[0])):
        return False
    return is_value(expected[0]) or 2 * sum(map(_is_label, expected)) < len(expected)


def _find_names(preamble: list[list[str]], target: str, filled: list[int]) -> list[str]:
    """Of the rows above the data, the one that names the target, or else one that spans the filled columns."""
    rows = preamble[::-1]
    # The first name may be blank, as above the row numbers that pandas and R write.
    spanning = [cells for cells in rows if len(cells) > filled[-1] and all(cells[at] for at in filled[1:])]
    candidates = [cells for cells in rows if _is_header(cells, target)] or spanning
    return max(candidates, key=lambda cells: (target in cells, len(set(filter(_is_label, cells)))), default=[])


def _matches(names: list[str], wanted: str) -> list[int]:
    return [at for at, name in enumerate(names) if name and _folded(name) == _folded(wanted)]


def _folded(name: str) -> str:
    """Without the "#" of a header written as a comment, as NumPy and gnuplot do."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removeprefix("#").split())
