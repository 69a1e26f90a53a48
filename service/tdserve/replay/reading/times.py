"""Timestamps as spreadsheets and loggers spell them, read as the wall clock showed them: zones are ignored."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from math import nan

import numpy as np
from dateutil import parser

from tdserve.learning.signals.clock import DAY
from tdserve_client.batch import Floats

_EPOCH = datetime(1970, 1, 1)
_EPOCH_ORDINAL = _EPOCH.toordinal()
_EPOCH_SERIAL = 25_569  # 1970-01-01, as spreadsheets count days
_CLOCK = re.compile(
    r"[T:_]?(?<!\d)([01]?\d|2[0-4]):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?(?![\d.])\s*(?:([ap])\.?m\.?)?"
    r"\s*(?-i:[A-Z]{1,4}\b)?\s*(?:[-+]\d\d(?::?\d\d)?)?",
    re.I,
)
_DOTTED_CLOCK = re.compile(r"\s*\d\d?\.\d\d\.\d\d\s*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"([a-z]{3,9},? +)?(\d{4}([-/.])\d\d?\3\d\d?|\d\d?([-/.])\d\d?\4(\d\d){1,2}|(19|20)\d\d([-/]\d\d|\d{4})"
    rf"|(\d\d?\.?[-/ ]?{_MONTH}|{_MONTH}[-/ ]+\d\d?(st|nd|rd|th)?)([-/, ]*\d{{2,4}})?|{_MONTH}[- ]\d{{4}}"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?)",
    re.I,
)
_MONTH_AND_NUMBER = re.compile(rf"\s*(?:(\d\d)[-/ ])?{_MONTH}(?:[-/ ]'?(\d\d))?\s*", re.I)
_MONTHS = _MONTH[1 : _MONTH.index(")")].split("|")
_DAY_AND_MONTH = re.compile(r"(?<![\d/-])(\d\d?)[-/](\d\d?)[-/]\d{2,4}")
_TIME_NAME = re.compile(r"(?<![a-z])(date|datum)|stamp|epoch|unix|^(time|zeit)|^(t|ts|utc)$|_at$", re.I)


def is_time_name(name: str) -> bool:
    return _TIME_NAME.search(name) is not None


def is_time(cell: str) -> bool:
    """Whether the cell spells a date, a time of day or both."""
    return not np.isnan(_spelled_seconds(cell, lambda: True))


def is_clock(cell: str) -> bool:
    """Whether the cell is a time of day alone, such as 18:00 or 18.00.00."""
    return bool(_CLOCK.fullmatch(cell.strip()) or _DOTTED_CLOCK.fullmatch(cell))


def day_and_month(cell: str) -> tuple[int, int] | None:
    """The first two parts of a date such as 01/02/2024, which may be in either order."""
    match = _DAY_AND_MONTH.search(cell)
    return (int(match[1]), int(match[2])) if match else None


def are_months(cells: Sequence[str]) -> bool:
    """Whether cells such as Apr-24 are months of 2024, as spreadsheets write them, and not days of April."""
    first, *others = map(_month_and_number, dict.fromkeys(cells))
    if first is None or not others or others[0] is None:
        return first is not None
    (month, number), (next_month, next_number) = first, others[0]
    return number > 31 or (month != next_month and abs(next_number - number) <= 1)


def read_months(cells: Sequence[str]) -> Floats:
    """Seconds since 1970 at the start of months such as Apr-24."""
    months, years = np.array([_month_and_number(cell) or (nan, nan) for cell in cells], dtype=np.float64).T
    return month_seconds(years, months)


def month_seconds(years: Floats, months: Floats) -> Floats:
    """Years of two digits are those from 1969 to 2068. NaN where there is no such month."""
    years = years + np.where(years < 69, 2000, np.where(years < 100, 1900, 0))
    sound = (years >= 1000) & (years < 10_000) & (years % 1 == 0) & np.isin(months, range(1, 13))
    since_1970 = np.where(sound, (years - 1970) * 12 + months - 1, 0).astype(np.int64).astype("datetime64[M]")
    return np.where(sound, since_1970.astype("datetime64[s]").astype(np.int64), nan)


def zone_seconds(cell: str) -> float:
    """How far the wall clock of an ISO 8601 time is ahead of UTC."""
    with suppress(ValueError):
        if offset := datetime.fromisoformat(cell.strip()).utcoffset():
            return offset.total_seconds()
    return 0.0


def read_spelled_times(cells: Sequence[str], day_first: Callable[[], bool]) -> Floats:
    """Seconds since 1970, or since midnight for a cell with no date. NaN for a cell that is no time."""
    with suppress(ValueError):
        moments = map(datetime.fromisoformat, cells)
        return np.array([_wall_seconds(moment) for moment in moments], dtype=np.float64)
    return np.array([_spelled_seconds(cell, day_first) for cell in cells])


def read_clocks(cells: Sequence[str]) -> Floats:
    """Seconds since midnight, for a column that holds the time of day beside a column of dates."""
    with_colons = [cell.replace(".", ":") if _DOTTED_CLOCK.fullmatch(cell) else cell for cell in cells]
    return read_spelled_times(with_colons, lambda: True)


def read_compact_times(cells: Sequence[str]) -> Floats:
    """Seconds since 1970 for digits such as 20240131 and 20240131180000."""
    digits = [cell.strip().ljust(14, "0") for cell in cells]
    return read_spelled_times([f"{cell[:8]}T{cell[8:10]}:{cell[10:12]}:{cell[12:]}" for cell in digits], lambda: True)


def is_compact_time(cell: str) -> bool:
    return re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", cell.strip()) is not None


def unix_unit(number: float) -> float | None:
    """The seconds in one unit, if the number is a Unix time from 1989 to 2103 in s, ms, µs or ns."""
    return next((unit for unit in (1, 1e-3, 1e-6, 1e-9) if 6e8 < number * unit < 4.2e9), None)


def is_serial_date(number: float) -> bool:
    """Whether the number is a spreadsheet's count of days, for a date from 1970 to 2064."""
    return _EPOCH_SERIAL <= number < 60_000


def serial_seconds(days: Floats) -> Floats:
    """Rounded to whole seconds, or 06:00 saved with few digits would fall just before the hour."""
    return np.round((days - _EPOCH_SERIAL) * DAY)


def _month_and_number(cell: str) -> tuple[int, int] | None:
    match = _MONTH_AND_NUMBER.fullmatch(cell)
    if match is None or bool(match[1]) == bool(match[3]):
        return None
    return _MONTHS.index(match[2].lower()) + 1, int(match[1] or match[3])


def _wall_seconds(moment: datetime) -> float:
    days = moment.toordinal() - _EPOCH_ORDINAL
    return days * DAY + moment.hour * 3600 + moment.minute * 60 + moment.second + moment.microsecond / 1e6


def _spelled_seconds(cell: str, day_first: Callable[[], bool]) -> float:
    clock = _CLOCK.search(cell)
    if clock is None:
        return _date_seconds(cell, day_first)
    hours, minutes, seconds, half = clock.groups("")
    hour = int(hours) % 12 + 12 * (half in "pP") if half else int(hours)
    time_of_day = hour * 3600 + int(minutes) * 60 + float(seconds.replace(",", ".") or 0)
    date = cell[: clock.start()] + cell[clock.end() :]
    return time_of_day + (_date_seconds(date, day_first) if date.strip() else 0)


@lru_cache(maxsize=256)  # a log repeats each date many times, and dateutil takes long over one
def _date_seconds(text: str, day_first: Callable[[], bool]) -> float:
    text = text.strip(" \t,[]")
    if _DATE.fullmatch(text):  # dateutil alone would make a date of almost any number or word
        dotted = re.search(r"(?<![\d.])\d\d?\.\d\d?\.", text) is not None
        with suppress(ValueError, OverflowError):
            order = day_first() if day_and_month(text) else dotted
            return _wall_seconds(parser.parse(text, dayfirst=order, default=_EPOCH))
    return nan
