"""Which columns of a log tell the time, and the time of each row."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tdserve.learning.signals.clock import DAY
from tdserve.replay.problems import Notes, quoted, refusal
from tdserve.replay.reading import times
from tdserve.replay.reading.layout import find_column
from tdserve.replay.reading.numbers import is_missing, read_numbers, readings
from tdserve.replay.reading.table import Columns, Table
from tdserve.replay.reading.time_parts import Parts, find_parts, seconds_of
from tdserve_client.batch import Floats

Reader = Callable[[Sequence[str]], Floats]
NO_TIME = "none"


class Clock:
    """Reads times from one column, from one of dates and one of times of day, or from parts. `columns` may be empty."""

    def __init__(self, table: Table, wanted: str | None) -> None:
        self._table, self._layout = table, table.layout
        self._readers, self._parts = ({}, {}) if wanted == NO_TIME else _find_columns(table, wanted)
        self.columns = [*self._readers, *self._parts.values()]
        self.zone = 0.0  # the seconds by which the last time's wall clock is ahead of UTC
        self._latest = np.nan
        self._steps_forward = self._steps_back = self._first_step_back = 0

    def read(self, columns: Columns, lines: Sequence[int]) -> Floats:
        """Seconds for each row, NaN where the time is missing."""
        seconds = np.zeros(len(lines))
        for at, reader in self._readers.items():
            seconds += self._checked(reader(columns[at]), [at], columns, lines)
        if self._parts:
            parts = {part: read_numbers(columns[at], self._table.decimal_mark) for part, at in self._parts.items()}
            seconds += self._checked(seconds_of(parts), [*self._parts.values()], columns, lines)
        if len(timed := np.flatnonzero(~np.isnan(seconds))):
            self.zone = times.zone_seconds(columns[self.columns[0]][timed[-1]])
        return seconds

    def _checked(self, seconds: Floats, sources: list[int], columns: Columns, lines: Sequence[int]) -> Floats:
        for row in np.flatnonzero(np.isnan(seconds)).tolist():
            cells = [columns[at][row] for at in sources]
            if not any(map(is_missing, cells)):
                labels = " and ".join(map(self._layout.label, sources))
                problem = f"{quoted(' '.join(cells))} in {labels} is not a time like those above it"
                raise refusal(f"{problem}; correct it, or add --time {NO_TIME}", lines[row])
        return seconds

    def check_order(self, seconds: Floats, lines: Sequence[int], notes: Notes) -> None:
        """Call with the times of all rows, in the order in which they are learned."""
        if len(missing := np.flatnonzero(np.isnan(seconds))):
            notes.add("No time, so the one before was used", lines[missing[0]], len(missing))
        known = np.flatnonzero(~np.isnan(seconds))
        steps = np.diff(seconds[known], prepend=self._latest)
        if len(known):
            self._latest = seconds[known[-1]]
        # A time of day with no date starts again at midnight.
        past_midnight = (np.abs(seconds[known]) < DAY) & (np.abs(steps + DAY) < DAY / 2)
        if len(back := known[(steps < 0) & ~past_midnight]):
            notes.add("Time steps back; the file's order was kept", lines[back[0]], len(back))
            self._first_step_back = self._first_step_back or lines[back[0]]
        self._steps_back += len(back)
        self._steps_forward += int(np.sum(steps > 0))
        if self._steps_back > 10 * (self._steps_forward + 1):
            raise refusal(
                "time runs backwards from here, as in a log with its newest row first; sort the rows oldest first,"
                f" or add --time {NO_TIME} to keep the order",
                self._first_step_back,
            )


def _find_columns(table: Table, wanted: str | None) -> tuple[dict[int, Reader], Parts]:
    """Decided by the header and the first rows alone."""
    layout = table.layout
    cells = (layout.first_row.cells + [""] * len(layout.names))[: len(layout.names)]
    others = [at for at in range(len(cells)) if at not in layout.targets]
    candidates = others if wanted is None else [find_column(layout.names, wanted, "--time")]
    readers: dict[int, Reader] = {}
    for at in candidates:
        declared = wanted is not None or times.is_time_name(layout.names[at])
        if times.are_months([cells[at], *(row[at] for row in layout.sample)]):
            readers[at] = times.read_months
        elif reader := _reader(table, cells[at], declared, leading=at == 0):
            readers[at] = reader
    clocks = [at for at in others if times.is_clock(cells[at])]
    parts = find_parts(layout, has_date=False)
    if set(readers) <= set(clocks) and set(parts.values()) & set(candidates):
        has_hour = any(part.startswith("hour") for part in parts)
        return dict.fromkeys([] if has_hour else clocks[:1], times.read_clocks), parts
    if not readers:
        if wanted is not None:
            at = candidates[0]
            problem = f"--time: {quoted(cells[at])} in {layout.label(at)} is not a time such as 2024-01-31 18:00"
            advice = "for elapsed time, leave --time out, as each row is one step"
            raise refusal(f"{problem}; {advice}", layout.first_row.line)
        return {}, {}

    def stands_still(at: int) -> bool:
        return len({row[at] for row in layout.sample}) == 1

    main = min(readers, key=lambda at: (is_missing(cells[at]), times.is_clock(cells[at]), stands_still(at), at))
    if readers[main]([cells[main]])[0] % DAY == 0 and ":" not in cells[main]:
        if clocks:
            return {main: readers[main], clocks[0]: times.read_clocks}, {}
        if not np.any(readers[main]([row[main] for row in layout.sample] or [cells[main]]) % DAY > 0):
            return {main: readers[main]}, find_parts(layout, has_date=True) if any(layout.names) else {}
    return {main: readers[main]}, {}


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
