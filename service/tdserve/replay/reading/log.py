"""A log as numbers, a bounded chunk at a time.

No column is given a type: a cell is a number or it is not, and a column of text is one whose cells never are. So what
a row contributes does not depend on the rows after it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tdserve.learning.kernels.jit import Floats
from tdserve.replay.clock import Clock
from tdserve.replay.layout import find_column
from tdserve.replay.numbers import ColumnReader, is_missing, readings
from tdserve.replay.problems import Notes, listed, quoted, refusal
from tdserve.replay.table import Spelling, Table

CHUNK_ROWS = 4096
CHUNK_CELLS = 2**18
MOST_INPUTS = 256


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, with NaN where a cell is missing."""

    target: Floats
    inputs: Floats  # a column for each of the log's other columns
    seconds: Floats | None  # None if the log has no time


class Log:
    def __init__(
        self, path: Path, target: str, spelling: Spelling, time: str | None = None, inputs: Sequence[str] = ()
    ) -> None:
        self.table = Table(path, target, spelling)
        self.layout = layout = self.table.layout
        self.clock = Clock(self.table, time)
        self.notes = Notes()
        chosen = {find_column(layout.names, name, "--input") for name in inputs} or range(len(layout.names))
        self.inputs = [at for at in sorted(chosen) if at != layout.target and at not in self.clock.columns]
        if len(self.inputs) > MOST_INPUTS:
            left_out = f"Only the first {MOST_INPUTS} of {len(self.inputs):,} inputs were used; choose with --input"
            self.notes.add(left_out, layout.first_row.line)
            del self.inputs[MOST_INPUTS:]
        self.numeric_inputs: set[int] = set()  # those that have held a number so far
        self._inputs_are_named = bool(inputs)
        self._readers = {at: ColumnReader(self.table.decimal_mark) for at in (layout.target, *self.inputs)}

    def chunks(self) -> Iterator[Chunk]:
        size = max(1, min(CHUNK_ROWS, CHUNK_CELLS // len(self.layout.names)))
        for lines, rows in self.table.batches(size, self.notes):
            columns = list(zip(*rows, strict=True))
            seconds = self.clock.read(columns, lines, self.notes) if self.clock.columns else None
            yield Chunk(self._target(columns[self.layout.target], lines), self._inputs(columns, lines), seconds)
        if self._inputs_are_named and (empty := [at for at in self.inputs if at not in self.numeric_inputs]):
            labels = listed([self.layout.label(at) for at in empty])
            raise refusal(f"--input: found no numbers, nor on/off, true/false or yes/no, in {labels}")

    def _target(self, cells: Sequence[str], lines: list[int]) -> Floats:
        numbers = self._readers[self.layout.target](cells)
        label = self.layout.label(self.layout.target)
        if len(gaps := np.flatnonzero(np.isnan(numbers))):
            self.notes.add(f"No number in {label}, so the row was not scored", lines[gaps[0]], len(gaps))
        for row in gaps.tolist():
            cell = cells[row]
            # A word is a logger's way to say "no reading", but with digits in it the cell may well hold one.
            if any(map(str.isdigit, cell)) and not is_missing(cell) and not readings(cell):
                raise refusal(f"{quoted(cell)} in {label} is not a number; correct the cell or empty it", lines[row])
        return numbers

    def _inputs(self, columns: Sequence[Sequence[str]], lines: list[int]) -> Floats:
        inputs = np.empty((len(lines), len(self.inputs)))
        for place, at in enumerate(self.inputs):
            inputs[:, place] = numbers = self._readers[at](columns[at])
            gaps = np.flatnonzero(np.isnan(numbers))
            if len(gaps) < len(lines):
                self.numeric_inputs.add(at)
            if len(gaps) and at in self.numeric_inputs:
                self.notes.add("No number in an input, so the one before was used", lines[gaps[0]], len(gaps))
        return inputs
