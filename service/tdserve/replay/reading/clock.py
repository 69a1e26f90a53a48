"""Which columns of a log tell the time, and the time of each row."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tdserve.learning.kernels.jit import Floats
from tdserve.replay import times
from tdserve.replay.layout import find_column
from tdserve.replay.numbers import is_missing, read_numbers, readings
from tdserve.replay.problems import Notes, quoted, refusal
from tdserve.replay.table import Table

Reader = Callable[[Sequence[str]], Floats]
NO_TIME = "none"


class Clock:
    """Reads times from one column, or from a column of dates and one of times of day. `columns` is empty if none."""

    def __init__(self, table: Table, wanted: str | None) -> None:
        self._layout = table.layout
        self._readers = {} if wanted == NO_TIME else _find_readers(table, wanted)
        self.columns = list(self._readers)
        self._latest = np.nan
        self._steps_forward = self._steps_back = self._first_step_back = 0

    def read(self, columns: Sequence[Sequence[str]], lines: list[int], notes: Notes) -> Floats:
        """Seconds for each row, NaN where the time is missing."""
        seconds = np.zeros(len(lines))
        for at, reader in self._readers.items():
            part = reader(columns[at])
            for row in np.flatnonzero(np.isnan(part)).tolist():
                if not is_missing(cell := columns[at][row]):
                    problem = f"{quoted(cell)} in {self._layout.label(at)} is not a time like those above it"
                    raise refusal(f"{problem}; correct it, or add --time {NO_TIME}", lines[row])
            seconds += part
        if len(missing := np.flatnonzero(np.isnan(seconds))):
            notes.add("No time, so the one before was used", lines[missing[0]], len(missing))
        self._check_order(seconds, lines, notes)
        return seconds

    def _check_order(self, seconds: Floats, lines: list[int], notes: Notes) -> None:
        known = np.flatnonzero(~np.isnan(seconds))
        steps = np.diff(seconds[known], prepend=self._latest)
        if len(known):
            self._latest = seconds[known[-1]]
        # A time of day with no date starts again at midnight.
        past_midnight = (np.abs(seconds[known]) < times.DAY) & (steps < -times.DAY / 2)
        if len(back := known[(steps < 0) & ~past_midnight]):
            notes.add("Time steps back; the file's order was kept", lines[back[0]], len(back))
            self._first_step_back = self._first_step_back or lines[back[0]]
        self._steps_back += len(back)
        self._steps_forward += int(np.sum(steps > 0))
        if self._steps_back > 10 * (self._steps_forward + 1):
            raise refusal(
                f"time runs backwards from here; sort the rows oldest first, or add --time {NO_TIME} to keep the order",
                self._first_step_back,
            )


def _find_readers(table: Table, wanted: str | None) -> dict[int, Reader]:
    """Decided by the header and the first data row alone, so that no later row changes the features."""
    layout = table.layout
    cells = (layout.first_row.cells + [""] * len(layout.names))[: len(layout.names)]
    others = [at for at in range(len(cells)) if at != layout.target]
    candidates = others if wanted is None else [find_column(layout.names, wanted, "--time")]
    readers = {}
    for at in candidates:
        declared = wanted is not None or times.is_time_name(layout.names[at])
        if reader := _reader(table, cells[at], declared, leading=at == 0):
            readers[at] = reader
    if not readers:
        if wanted is not None:
            at = candidates[0]
            problem = f"--time: {quoted(cells[at])} in {layout.label(at)} is not a time such as 2024-01-31 18:00"
            advice = "for elapsed time, leave --time out, as each row is one step"
            raise refusal(f"{problem}; {advice}", layout.first_row.line)
        return {}

    main = min(readers, key=lambda at: (is_missing(cells[at]), times.is_clock(cells[at]), at))
    if readers[main]([cells[main]])[0] % times.DAY == 0 and ":" not in cells[main]:
        for at in others:
            if at != main and times.is_clock(cells[at]):
                return {main: readers[main], at: times.read_clocks}
    return {main: readers[main]}


def _reader(table: Table, cell: str, declared: bool, leading: bool) -> Reader | None:
    """How to read a column that starts with this cell. A bare number needs its name or place to pass for a time."""
    if declared and times.is_compact_time(cell):
        return times.read_compact_times
    if not (options := readings(cell)):
        spelled = times.is_time(cell) or (declared and leading and is_missing(cell))
        return partial(times.read_spelled_times, day_first=table.day_first) if spelled else None
    number = min(options.values())
    if (declared or leading) and (unit := times.unix_unit(number)):
        return lambda cells: read_numbers(cells, table.decimal_mark) * unit
    if declared and times.is_serial_date(number):
        return lambda cells: times.serial_seconds(read_numbers(cells, table.decimal_mark))
    return None
