"""Time in several columns of numbers, such as year, month, day, hour and minute."""

import re

import numpy as np

from tdserve.learning.signals.clock import DAY
from tdserve.replay.reading.layout import Layout
from tdserve.replay.reading.times import month_seconds
from tdserve_client.batch import Floats

# For each part: how columns are named for it, and its least and greatest value.
PARTS = {
    "year": (r"y|yy|yyyy|yr|year|jahr", 0, 9999),
    "month": (r"m|mm|mo|mon|mnth|month|monat", 1, 12),
    "day": (r"d|dd|dy|da|day|dom|tag", 1, 31),
    "day of year": (r"doy|j?day|yday|ddd|julian|julian ?day|day ?of ?year", 1, 366),
    "hour": (r"h|hh|hr|hour|stunde", 0, 24),
    "hour and minute": (r"hhmm|hrmn|hour ?minute|hour|time", 0, 2400),
    "minute": (r"m|mm|mi|mn|min|minute", 0, 59),
    "second": (r"s|ss|sec|second|sekunde", 0, 60.999),
}
SECONDS = {"day": DAY, "day of year": DAY, "hour": 3600, "minute": 60, "second": 1}
UNNAMED = ("year", "month", "day", "hour", "minute")  # the order of the first columns, in a file with no header
Parts = dict[str, int]  # each one's column


def find_parts(layout: Layout, has_date: bool) -> Parts:
    """The columns that together tell the time; with `has_date`, only the time of day. Each needs those above it."""
    named = _named(layout, has_date) if any(layout.names) else _leading(layout)
    date = ["year", *(["month", "day"] if "month" in named else ["day of year"])]
    clock = [*(["hour", "minute"] if "hour" in named else ["hour and minute"]), "second"]
    parts: Parts = {}
    for part in clock if has_date else date + clock:
        if part not in named:
            break
        parts[part] = named[part]
    return parts if has_date or len(parts) > 1 else {}


def seconds_of(parts: dict[str, Floats]) -> Floats:
    """Since 1970, or since midnight if there is no year. NaN where a part is missing or out of its range."""
    total = np.zeros(len(next(iter(parts.values()))))
    if "year" in parts:
        total += month_seconds(parts["year"], parts.get("month", np.ones(len(total))))
    for part, values in parts.items():
        _, least, greatest = PARTS[part]
        values = np.where((least <= values) & (values <= greatest), values, np.nan)
        if part == "hour and minute":
            total += values // 100 * 3600 + values % 100 * 60
        else:
            total += (values - least) * SECONDS.get(part, 0)
    return total


def _named(layout: Layout, has_date: bool) -> Parts:
    found: Parts = {}
    for at, name in enumerate(layout.names):
        word = re.sub(r"[(\[].*|\b(utc|gmt|lst)\b", "", name.lower().replace("_", " ")).strip("# ")
        for part, (spellings, _, _) in PARTS.items():
            # "mm" is the month before the hour and the minute after it, and a day with no month is of the year.
            misread = (part == "month" and word in ("m", "mm") and (has_date or "hour" in found)) or (
                part == "minute" and word in ("m", "mm") and "hour" not in found
            )
            if part not in found and not misread and re.fullmatch(spellings, word) and _fits(layout, at, part):
                found[part] = at
    return found


def _leading(layout: Layout) -> Parts:
    found: Parts = {}
    for at, part in enumerate(UNNAMED[: len(layout.names)]):
        if not _fits(layout, at, part):
            break
        found[part] = at
    is_date = len(found) >= 3 and all(re.fullmatch(r"(19|20)\d\d", cells[0]) for cells in layout.sample)
    return found if is_date else {}


def _fits(layout: Layout, at: int, part: str) -> bool:
    _, least, greatest = PARTS[part]
    spelling = r"\d{1,2}([.,]\d*)?" if part == "second" else r"(\d{4}|\d{1,3})([.,]0*)?"
    cells = [cells[at] for cells in layout.sample if cells[at]]
    fitting = sum(
        bool(re.fullmatch(spelling, cell)) and least <= float(cell.replace(",", ".")) <= greatest for cell in cells
    )
    return at not in layout.targets and fitting > 0.9 * len(cells)
