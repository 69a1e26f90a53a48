"""Files as spreadsheets and loggers save them give the clean file's numbers, or a message with the line and the fix."""

import csv
import io
import re
from datetime import datetime

import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tdserve.replay.reading.log import MOST_INPUTS
from tdserve.replay.reading.table import CHUNK_ROWS
from tdserve_client.errors import TdserveError
from tests.replay.logs import as_csv, moments, open_log, read

TIMES = moments(12, minutes=450)
LEVELS = [1200.5 + 7.25 * row for row in range(12)]
FLOWS = [row / 4 - 1 for row in range(12)]
SECONDS = np.array([(moment - datetime(1970, 1, 1)).total_seconds() for moment in TIMES])
CLEAN = as_csv(time=TIMES, level=LEVELS, flow=FLOWS)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
SEMICOLONS = CLEAN.replace(",", ";")


def inserted(line, at=3):
    return "".join([HEADER, *LINES[:at], line, *LINES[at:]])


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big end first": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "a long name": CLEAN.replace("level", '"Level, mm (LGR S/N: 10000001, LBL: north tank)"'),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": re.sub(r"(?<=\d) ", "T", CLEAN).replace(",", "   "),
    "spaces around cells": CLEAN.replace(",", " , "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "".join(LINES).replace("\n", ",\n"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "grouped by commas": re.sub(r",1(2\d\d\.\d+)", r',"1,\1"', CLEAN),
    "grouped by points": SEMICOLONS.replace(".", ",").replace(";12", ";1.2"),
    "grouped by spaces": SEMICOLONS.replace(";12", ";1\u202f2"),
    "degrees and minus signs": re.sub(r"(,12[\d.]+)", r"\1 °C", CLEAN).replace(",-", ",\u2212"),
    "capitals in the header": CLEAN.upper(),
    "title": "Tank 4, north yard\n\n" + CLEAN,
    "title that is the target's name": "Level,,\n,,\n" + CLEAN,
    "export details": "Exported,2024-03-01\nRows,12\n2024\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "header as a comment": "# " + CLEAN,
    "group names": "Clock,Tank,Pump\n" + CLEAN,
    "units": inserted("UTC,mm,l/s\n", at=0),
    "no units": inserted(",-,-\n", at=0),
    "blank rows": inserted("\n , ,\n   \n") + ",,\n\n",
    "comment": inserted("# restarted, after 3 s\n"),
    "repeated header": inserted(HEADER),
    "totals": CLEAN + "Total,14884.5,4.5\n",
    "code fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("text", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_a_saved_form_reads_as_the_clean_file(tmp_path, text):
    target, inputs, seconds = read(open_log(tmp_path, text))
    assert target.tolist() == LEVELS
    assert inputs[:, 0].tolist() == FLOWS
    assert_array_equal(seconds, SECONDS)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y-%m-%d %H:%M:%S+02:00",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%d-%m-%Y %H:%M",
        "%d %b %Y %H:%M",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %I:%M %p",
        "%a %b %d %H:%M:%S %Y",
        "%d/%b/%Y:%H:%M:%S +0100",
        "%Y%m%d%H%M%S",
    ],
)
def test_date_spellings(tmp_path, spelling):
    text = as_csv(time=[f'"{moment:{spelling}}"' for moment in TIMES], level=LEVELS)
    assert_array_equal(read(open_log(tmp_path, text))[2], SECONDS)


@pytest.mark.parametrize("numbers", [SECONDS, SECONDS * 1e3, SECONDS * 1e9, (SECONDS / 86400 + 25569).round(7)])
def test_unix_and_spreadsheet_times(tmp_path, numbers):
    assert_allclose(read(open_log(tmp_path, as_csv(level=LEVELS, timestamp=numbers)))[2], SECONDS, rtol=0, atol=1e-3)


@pytest.mark.parametrize("clock", ["%H:%M:%S", "%H.%M.%S"])
def test_date_and_time_in_two_columns(tmp_path, clock):
    text = as_csv(Date=[f"{t:%d/%m/%Y}" for t in TIMES], Time=[f"{t:{clock}}" for t in TIMES], level=LEVELS)
    assert_array_equal(read(open_log(tmp_path, text))[2], SECONDS)


@pytest.mark.parametrize(
    ("header", "spelling"),
    [
        ("#YY MM DD hh mm level\n#yr mo dy hr mn m", "%Y %m %d %H %M "),
        ("yy mm dd hh mm level", "%y %m %d %H %M "),
        ("Day,Month,Year,Hour (UTC),Minute,Second,level", "%d,%m,%Y,%H,%M,%S,"),
        ("year,doy,hhmm,level", "%Y,%j,%H%M,"),
        ("year,month,day,time,level", "%Y,%m,%d,%H:%M,"),
        ("date,hour,min,level", "%Y-%m-%d,%H,%M,"),
        ("", "%Y %m %d %H %M "),
    ],
)
def test_time_in_several_columns(tmp_path, header, spelling):
    text = header + "".join(f"\n{time:{spelling}}{level}" for time, level in zip(TIMES, LEVELS, strict=True))
    target, inputs, seconds = read(open_log(tmp_path, text, "level" if header else "6"))
    assert (target.tolist(), inputs.size) == (LEVELS, 0)
    assert_array_equal(seconds, SECONDS)


def test_columns_that_only_sound_like_parts_of_a_time_are_inputs(tmp_path):
    _, inputs, seconds = read(open_log(tmp_path, as_csv(y=FLOWS, m=range(1, 13), h=range(12), level=LEVELS)))
    assert seconds is None
    assert inputs.shape == (12, 3)


@pytest.mark.parametrize("spelling", ["%b-%y", "%y-%b", "%B %y", "%b %Y", "%Y-%m", "%Y,%m"])
@pytest.mark.parametrize("first_year", [1999, 2024])
def test_months_are_not_days(tmp_path, spelling, first_year):
    months = [datetime(first_year + at // 12, at % 12 + 1, 1) for at in range(11, 23)]
    text = as_csv(**{"year,month" if "," in spelling else "month": [f"{m:{spelling}}" for m in months]}, level=LEVELS)
    assert read(open_log(tmp_path, text))[2].tolist() == [(m - datetime(1970, 1, 1)).total_seconds() for m in months]


def test_days_without_a_year_are_not_months(tmp_path):
    text = as_csv(day=["Apr-29", "Apr-30", "May-01"], level=LEVELS[:3])
    assert np.diff(read(open_log(tmp_path, text))[2]).tolist() == [86400, 86400]


def test_elapsed_time_is_an_input_and_no_clock(tmp_path):
    _, inputs, seconds = read(open_log(tmp_path, as_csv(time=FLOWS, level=LEVELS)))
    assert seconds is None
    assert inputs[:, 0].tolist() == FLOWS


@pytest.mark.parametrize("above", ["", "Run 7\n\n", "# Exported: 2024-01-31\n"])
def test_a_position_names_the_target_of_a_file_with_no_header(tmp_path, above):
    text = above + "".join(f"{level},{flow},turn left\n" for level, flow in zip(LEVELS, FLOWS, strict=True))
    target, inputs, _ = read(open_log(tmp_path, text, target="2"))
    assert target.tolist() == FLOWS
    assert inputs.T.tolist() == [LEVELS]


@pytest.mark.parametrize("mark", ".,")
def test_a_single_column(tmp_path, mark):
    assert read(open_log(tmp_path, as_csv(level=LEVELS).replace(".", mark)))[0].tolist() == LEVELS


def test_a_whole_number_after_a_time_is_not_its_fraction_of_a_second(tmp_path):
    assert read(open_log(tmp_path, as_csv(time=TIMES, level=range(12))))[0].tolist() == list(range(12))


def test_row_names_without_a_heading(tmp_path):
    text = HEADER + "".join(f'"{row}",{line}' for row, line in enumerate(LINES, 1))
    assert read(open_log(tmp_path, text))[0].tolist() == LEVELS


def test_a_name_that_is_a_number_wins_over_a_position(tmp_path):
    assert read(open_log(tmp_path, CLEAN.replace("level,flow", "3,2"), target="2"))[0].tolist() == FLOWS


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "-", "#DIV/0!", "inf", "9.9E37", "offline"])
@pytest.mark.parametrize("row", [0, 4])
def test_a_missing_cell_keeps_its_row_and_is_reported(tmp_path, cell, row):
    log = open_log(tmp_path, CLEAN.replace(str(LEVELS[row]), cell))
    assert_array_equal(read(log)[0], [*LEVELS[:row], np.nan, *LEVELS[row + 1 :]])
    assert log.notes.sentences() == [f"No number in 'level', so the row was not scored: line {row + 2}."]


@pytest.mark.parametrize("words", [("OFF", "ON"), ("False", "True"), ("no", " Yes ")])
@pytest.mark.parametrize("others", [{}, {"No": range(12)}, {"time": TIMES, "flow": FLOWS}], ids=len)
def test_flags_are_ones_and_zeros(tmp_path, words, others):
    bits = [1, 0, 0] * 4
    flags = [words[bit] for bit in bits]
    assert read(open_log(tmp_path, as_csv(**others, level=flags)))[0].tolist() == bits
    text = as_csv(**others, pump=flags, level=flags[::-1])
    assert read(open_log(tmp_path, text, inputs=["pump"]))[1][:, 0].tolist() == bits


def test_a_gauge_that_says_off_has_no_reading(tmp_path):
    target, _, _ = read(
        open_log(tmp_path, as_csv(row=range(CHUNK_ROWS + 2), level=[21.5, *["OFF"] * CHUNK_ROWS, "OFF"]))
    )
    assert np.isnan(target[1:]).all()


def test_time_that_steps_back_keeps_the_order_and_is_reported(tmp_path):
    log = open_log(tmp_path, CLEAN + LINES[3])
    assert read(log)[0].tolist() == [*LEVELS, LEVELS[3]]
    assert log.notes.sentences() == ["Time steps back; the file's order was kept: line 14."]


DOUBTFUL_DATES = "time,level\n01/02/2024,1\n01/03/2024,2\n"
REFUSED = [
    ("", "the file is empty"),
    (HEADER, "no rows of numbers"),
    (CLEAN.replace("level", "depth"), "no column 'level'; give --target one of 'time', 'depth', 'flow'"),
    ("".join(LINES), "no header, so give --target a position from 1 to 3"),
    (CLEAN.replace("flow", "level"), "columns 2 and 3 are both named 'level'"),
    (inserted("2024-01-12 00:00,about 5,1\n"), "line 5: 'about 5' in 'level' is not a number"),
    (inserted("2024-01-12 00:00,1_5,1\n"), "line 5: '1_5' in 'level' is not a number"),
    (inserted("2024-13-45 00:00,5,1\n"), "line 5: '2024-13-45 00:00' in 'time' is not a time.*--time none"),
    (inserted("2024-01-12 00:00,5,5,1\n"), "line 5: 4 cells in a table of 3 columns"),
    (inserted('2024-01-12 00:00,"5,1\n', at=10), "line 12: .*stray quote"),
    (HEADER + "".join(reversed(LINES)), "line 3: time runs backwards.*newest"),
    (DOUBTFUL_DATES, "line 2: '01/02/2024' may start with.*--dates day-first"),
    ("a;level\n1;987\n2;1.234\n", "line 3: '1.234' may be 1.234 or 1234; add --decimal"),
    ('a,level\n1,"1,234"\n', "line 2: '1,234' may be 1.234 or 1234; add --decimal"),
    (CLEAN.replace("flow", "°C").encode("cp1252"), "is not utf-8 text.*--encoding"),
    (CLEAN.replace("level,flow", "level 1,level 2"), "several columns start with 'level'.*2 for 'level 1'"),
    ("year,month,day,level\n" + "2024,1,1,5\n" * 20 + "2024,13,1,5\n", "line 22: '2024 13 1' in .* is not a time"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message[:40] for _, message in REFUSED])
def test_a_refusal_names_the_cause(tmp_path, text, message):
    with pytest.raises(TdserveError, match=message):
        read(open_log(tmp_path, text))


def test_options_settle_what_the_file_leaves_open(tmp_path):
    for decimal, expected in {"point": 1.234, "comma": 1234}.items():
        assert read(open_log(tmp_path, "a;level\n1;1.234\n", decimal=decimal))[0] == [expected]
    for dates, days in {"day-first": 29, "month-first": 1}.items():
        assert np.diff(read(open_log(tmp_path, DOUBTFUL_DATES, dates=dates))[2]) == [days * 86400]
    assert read(open_log(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16"))[0].tolist() == LEVELS
    assert read(open_log(tmp_path, DOUBTFUL_DATES, time="none"))[2] is None
    assert read(open_log(tmp_path, "a:level\n1:2\n", separator=":"))[0] == [2]


def test_a_row_far_down_settles_the_decimal_mark(tmp_path):
    target, _, _ = read(open_log(tmp_path, "a;level\n" + "1;1,250\n" * CHUNK_ROWS + "1;0,5\n"))
    assert target.tolist() == [1.25] * CHUNK_ROWS + [0.5]


def test_inputs_are_bounded_and_can_be_chosen(tmp_path):
    text = as_csv(level=LEVELS, **{f"c{at}": [at] * 12 for at in range(300)})
    log = open_log(tmp_path, text)
    assert read(log)[1].shape == (12, MOST_INPUTS)
    assert "--input" in log.notes.sentences()[0]
    assert read(open_log(tmp_path, text, inputs=["C299", "3"]))[1][0].tolist() == [1, 299]


@settings(max_examples=100)
@given(
    separator=st.sampled_from(",;\t|"),
    style=st.sampled_from(["{:.0f}", "{:.1f}", "{:.4f}", "{:e}"]),
    comma=st.booleans(),
    clock=st.sampled_from(["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p"]),
    order=st.permutations(["time", "level", "flow", "state"]),
    width=st.integers(1, 4),
    header=st.booleans(),
    title=st.sampled_from([[], [["Tank 4"], []], [["Site: north, 2nd floor; east"]]]),
    count=st.integers(8, 12),
)
def test_spellings_combine(tmp_path, separator, style, comma, clock, order, width, header, title, count):
    names = [name for at, name in enumerate(order) if at < width or name == "level"]
    assume(header or len(names) > 1 or not comma)  # 1,5 alone is also two columns
    levels = [style.format(level) for level in LEVELS]
    columns = {
        "time": [f"{moment:{clock}}" for moment in TIMES],
        "level": [level.replace(".", ",") if comma else level for level in levels],
        "flow": range(12),
        "state": ["on, full; ok", "off"] * 6,
    }
    rows = list(zip(*(columns[name][:count] for name in names), strict=True))
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(title + [names] * header + rows)
    note(text.getvalue())

    target, _, seconds = read(open_log(tmp_path, text.getvalue(), "level" if header else str(names.index("level") + 1)))
    assert target.tolist() == [float(level) for level in levels[:count]]
    assert_array_equal(seconds, SECONDS[:count] if "time" in names else None)


def test_a_constant_date_is_not_taken_for_the_clock(tmp_path):
    text = as_csv(start=["2020-01-01T00:00:00Z"] * 12, time=TIMES, level=LEVELS)
    assert_array_equal(read(open_log(tmp_path, text))[2], SECONDS)


def test_a_unit_that_differs_from_the_target_in_letter_case_is_not_its_name(tmp_path):
    opened = open_log(tmp_path, "time,v,battery\nTS,degC,V\n" + "".join(LINES), target="v")
    assert_array_equal(read(opened)[0], LEVELS)


def test_a_clock_that_falls_back_to_1970_is_reported(tmp_path):
    opened = open_log(tmp_path, inserted("1970-01-01 00:00:03,1215,0\n"))
    read(opened)
    assert opened.notes.sentences() == ["Time steps back; the file's order was kept: line 5."]


def test_the_zone_is_that_of_the_last_row_with_a_time(tmp_path):
    opened = open_log(tmp_path, as_csv(time=[f"{time}+02:00" for time in TIMES[:-1]] + [""], level=LEVELS))
    read(opened)
    assert opened.clock.zone == 7200
