"""A log as readings of named signals, a bounded chunk at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.signals.settings import MAX_SIGNALS
from tdserve.replay.problems import Notes, listed, quoted, refusal
from tdserve.replay.reading.clock import Clock
from tdserve.replay.reading.keys import NO_KEY, find_key
from tdserve.replay.reading.layout import find_column
from tdserve.replay.reading.numbers import ColumnReader, is_missing, readings
from tdserve.replay.reading.pivot import pivot
from tdserve.replay.reading.table import CHUNK_CELLS, CHUNK_ROWS, Spelling, Table
from tdserve_client.batch import Floats

MOST_INPUTS = 256
LONGEST_NAME = 240  # leaves room in a signal's name for a number that makes it distinct


@dataclass(frozen=True)
class Choices:
    """The columns that the user names."""

    targets: Sequence[str]
    inputs: Sequence[str] = ()
    time: str | None = None
    key: str | None = None


class Signal(NamedTuple):
    name: str  # in the session
    label: str  # in messages
    is_target: bool


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows."""

    values: Floats  # a column for each signal, with NaN where a cell is missing
    seconds: Floats | None  # None if the log has no time
    lines: NDArray[np.int64]  # of each value in the file


class Log:
    """A log with a row for each time. Its signals are the targets, and the inputs that hold a number somewhere."""

    key: Sequence[int] = ()

    def __init__(self, table: Table, clock: Clock, inputs: Sequence[str]) -> None:
        self.table, self.layout, self.clock, self.notes = table, table.layout, clock, Notes()
        self.columns = sorted([*self.layout.targets, *self._find_inputs(inputs)])
        names = [self.layout.names[at] or str(at + 1) for at in self.columns]
        self.signals = [
            Signal(name, self.layout.label(at), at in self.layout.targets)
            for name, at in zip(_distinct(names), self.columns, strict=True)
        ]
        self.targets = [self.columns.index(at) for at in self.layout.targets]  # their places among the signals

    def chunks(self) -> Iterator[Chunk]:
        readers = [ColumnReader(self.table.decimal_mark) for _ in self.columns]
        for lines, cells in self.table.chunks(self.notes):
            seconds = self.clock.read(cells, lines) if self.clock.columns else None
            if seconds is not None:
                self.clock.check_order(seconds, lines, self.notes)
            values = np.column_stack([read(cells[at]) for read, at in zip(readers, self.columns, strict=True)])
            for place in np.flatnonzero(np.isnan(values).any(axis=0)).tolist():
                self._note_gaps(self.signals[place], values[:, place], cells[self.columns[place]], lines)
            yield Chunk(values, seconds, np.broadcast_to(np.array(lines)[:, None], values.shape))

    def _note_gaps(self, signal: Signal, values: Floats, cells: Sequence[str], lines: list[int]) -> None:
        gaps = np.flatnonzero(np.isnan(values)).tolist()
        if not signal.is_target:
            self.notes.add("No number in an input, so it was carried on from the one before", lines[gaps[0]], len(gaps))
            return
        self.notes.add(f"No number in {signal.label}, so the row was not scored", lines[gaps[0]], len(gaps))
        for row in gaps:
            cell = cells[row]
            # A word is a logger's way to say "no reading", but with digits in it the cell may well hold one.
            if any(map(str.isdigit, cell)) and not is_missing(cell) and not readings(cell):
                problem = f"{quoted(cell)} in {signal.label} is not a number; correct the cell or empty it"
                raise refusal(problem, lines[row])

    def _find_inputs(self, wanted: Sequence[str]) -> list[int]:
        layout = self.layout
        if len(layout.targets) > MAX_SIGNALS:
            raise refusal(f"--target: give at most {MAX_SIGNALS} columns")
        chosen = {find_column(layout.names, name, "--input") for name in wanted} or range(len(layout.names))
        inputs = [at for at in sorted(chosen) if at not in (*layout.targets, *self.clock.columns, *self.key)]
        if len(inputs) > (most := min(MOST_INPUTS, MAX_SIGNALS - len(layout.targets))):
            left_out = f"Only the first {most} of {len(inputs):,} inputs were used; choose with --input"
            self.notes.add(left_out, layout.first_row.line)
            del inputs[most:]
        unseen = self._without_numbers(inputs)
        if wanted and unseen:
            labels = listed([layout.label(at) for at in unseen])
            raise refusal(f"--input: found no numbers, nor on/off, true/false or yes/no, in {labels}")
        return [at for at in inputs if at not in unseen]

    def _without_numbers(self, columns: list[int]) -> list[int]:
        first = self.layout.sample[:1]
        unseen = [at for at in columns if not any(readings(cells[at]) for cells in first)]
        for _, cells in self.table.chunks(Notes()) if unseen else ():
            unseen = [at for at in unseen if np.isnan(ColumnReader(self.table.decimal_mark)(cells[at])).all()]
            if not unseen:
                break
        return unseen


class LongLog(Log):
    """A log with a row for each sensor and time. It is read whole, and each sensor's values become a signal."""

    def __init__(self, table: Table, clock: Clock, inputs: Sequence[str], key: list[int]) -> None:
        self.key = key
        super().__init__(table, clock, inputs)
        self._pivoted = pivoted = pivot(table, clock, key, self.columns, self.notes)
        columns = [self.signals[place] for _, place in pivoted.series]
        names = [
            sensor if len(self.columns) == 1 else f"{sensor} {column.name}"
            for (sensor, _), column in zip(pivoted.series, columns, strict=True)
        ]
        self.signals = [
            Signal(name, quoted(name), column.is_target) for name, column in zip(_distinct(names), columns, strict=True)
        ]
        self.targets = [place for place, signal in enumerate(self.signals) if signal.is_target]
        if not self.targets:
            raise refusal(
                f"{self.layout.label(self.layout.targets[0])} holds no numbers; give --target a numeric column"
            )

    def chunks(self) -> Iterator[Chunk]:
        size = min(CHUNK_ROWS, CHUNK_CELLS // len(self.signals))
        for start in range(0, self._pivoted.rows, size):
            yield Chunk(*self._pivoted.part(start, start + size))


def open_log(path: Path, choices: Choices, spelling: Spelling) -> Log:
    table = Table(path, choices.targets, spelling)
    clock = Clock(table, choices.time)
    if choices.key is None:
        key = find_key(table, clock)
    else:
        key = [] if choices.key == NO_KEY else [find_column(table.layout.names, choices.key, "--key")]
    return LongLog(table, clock, choices.inputs, key) if key else Log(table, clock, choices.inputs)


def _distinct(names: list[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        name = distinct = name[:LONGEST_NAME]
        count = 1
        while distinct in found:
            count += 1
            distinct = f"{name} ({count})"
        found[distinct] = None
    return list(found)
