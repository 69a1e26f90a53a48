"""Finds the key of a log that has a row for each sensor and time: the columns that say whose row it is."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tdserve.replay.problems import Notes
from tdserve.replay.reading.clock import Clock
from tdserve.replay.reading.layout import is_value
from tdserve.replay.reading.numbers import is_flag, is_missing, read_numbers
from tdserve.replay.reading.table import Columns, Table
from tdserve_client.batch import Floats

NO_KEY = "none"
_KEY_NAME = re.compile(
    r"(?<![a-z])id$|uid$|sensor$|entity|device$|station$|channel$|node$|site$|meter$|name$|tag$|topic|register|metric"
    r"|variable|parameter|field$|series|symbol|location",
    re.I,
)
FEWEST_ROWS = 2  # for each value of a key, on average
SHARED_TIMES = 0.3  # the share of rows that repeat a time, from which that is no accident
# Where sensors take turns, a value is nearer to the last with its key than to the row above. For a column with a key's
# name and for any other: the least share of rows that change the key, and the most that the first distance may be of
# the second. A label that merely follows the target, such as high and low, gets to about a half.
NAMED_TURNS, OTHER_TURNS = (0.05, 0.5), (0.4, 0.25)
FIRST_BLOCK, MOST_BLOCKS = 20, 1024  # the rows for which a number must hold to pass for a key, and the blocks


def find_key(table: Table, clock: Clock) -> list[int]:
    """No columns, if the log has a row for each time."""
    layout = table.layout
    others = [at for at in range(len(layout.names)) if at not in (*layout.targets, *clock.columns)]
    named = [at for at in others if _KEY_NAME.search(layout.names[at])]
    labels = [at for at in others if at in named or any(_is_label(cells[at]) for cells in layout.sample[:1])]
    backwards = False
    for lines, columns in table.chunks(Notes()):
        seconds = clock.read(columns, lines) if clock.columns else np.arange(len(lines), dtype=np.float64)
        target = read_numbers(columns[layout.targets[0]], table.decimal_mark)
        steps = np.diff(seconds, prepend=np.nan)
        shares_times, backwards = bool(np.mean(steps == 0) >= SHARED_TIMES), bool(np.mean(steps < 0) > 0.5)
        varied = [at for at in (others if shares_times else labels) if _could_be_key(columns[at])]
        varied.sort(key=lambda at: (at not in named, at not in labels, -len(set(columns[at]))))
        together = sorted(at for at in varied if at in labels)
        for key in [[at] for at in varied] + [together] * (len(together) > 1):
            keys = list(zip(*(columns[at] for at in key), strict=True))
            if shares_times:
                found = _parts_rows(keys, seconds) and (key[0] in labels or _take_turns(keys, target, *NAMED_TURNS))
            else:
                found = _take_turns(keys, target, *(NAMED_TURNS if key[0] in named else OTHER_TURNS))
            if found:
                return key
        break
    numbered = [at for at in others if _is_one_number({cells[at] for cells in layout.sample[:FIRST_BLOCK]})]
    candidates = sorted({*labels, *numbered})
    return _key_of_blocks(table, clock, candidates, backwards) if clock.columns and candidates else []


def _is_label(cell: str) -> bool:
    return not (is_value(cell) or is_missing(cell) or is_flag(cell))


def _is_one_number(cells: set[str]) -> bool:
    return len(cells) == 1 and min(cells).isdecimal()


def _could_be_key(cells: Sequence[str]) -> bool:
    return 1 < len(set(cells)) <= len(cells) / FEWEST_ROWS


def _parts_rows(keys: list[tuple[str, ...]], seconds: Floats) -> bool:
    """Whether the key tells apart nearly all rows that have one time."""
    times = seconds.tolist()
    return len(keys) - len(set(zip(keys, times, strict=True))) <= 0.1 * (len(keys) - len(set(times)))


def _take_turns(keys: list[tuple[str, ...]], values: Floats, least_turns: float, nearer: float) -> bool:
    last: dict[tuple[str, ...], float] = {}
    from_own = from_above = above = 0.0
    for key, value in zip(keys, values.tolist(), strict=True):
        if value == value:
            if key in last:
                from_own, from_above = from_own + abs(value - last[key]), from_above + abs(value - above)
            last[key] = above = value
    turns = sum(before != key for before, key in pairwise(keys))
    return turns >= least_turns * len(keys) and from_own < nearer * from_above


def _key_of_blocks(table: Table, clock: Clock, candidates: list[int], backwards: bool) -> list[int]:
    """The column at whose changes time mostly starts again, as when each sensor's rows come together."""
    changes, restarts = dict.fromkeys(candidates, 0), dict.fromkeys(candidates, 0)
    above: Columns = []
    for lines, columns in table.chunks(Notes()):
        above = above or [column[:1] for column in columns]
        columns, lines = [(*top, *column) for top, column in zip(above, columns, strict=True)], [lines[0], *lines]
        above = [column[-1:] for column in columns]
        for at in list(changes):
            rows = [row for row, (before, cell) in enumerate(pairwise(columns[at]), 1) if before != cell]
            changes[at] += len(rows)
            if changes[at] > MOST_BLOCKS:
                del changes[at]
            elif rows:
                pairs = [row + step for row in rows for step in (-1, 0)]
                seconds = clock.read([[column[row] for row in pairs] for column in columns], [lines[r] for r in pairs])
                restarts[at] += int(np.sum(np.sign(seconds[1::2] - seconds[::2]) == (1 if backwards else -1)))
        if not changes:
            break
    keys = [at for at, count in changes.items() if 2 * restarts[at] > count]
    return [max(keys, key=lambda at: restarts[at])] if keys else []
