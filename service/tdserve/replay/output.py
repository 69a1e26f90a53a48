"""The files that replay writes. None may take the place of the log."""

import csv
import io
import os
from pathlib import Path

import msgspec

from tdserve.replay.problems import refusal
from tdserve_client.batch import Floats


def check_distinct(paths: dict[str, Path | None]) -> None:
    """Refuse two roles for one file, under whatever names."""
    given = [(role, path) for role, path in paths.items() if path is not None]
    for at, (role, path) in enumerate(given):
        for other_role, other in given[:at]:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else os.path.realpath(path) == os.path.realpath(other):
                raise refusal(f"{role} would overwrite {other_role} ({other}); choose another name")


def predictions_header(targets: list[str], predictions: list[str]) -> bytes:
    names = ["value", "prediction"] if len(predictions) == 1 else [*targets, *predictions]
    text = io.StringIO()
    # A spreadsheet would run a name that starts like a formula.
    csv.writer(text, lineterminator="\n").writerow(["row", *("'" * (name[0] in "=+-@\t\r") + name for name in names)])
    return text.getvalue().encode()


def prediction_lines(first_row: int, measured: Floats, predictions: Floats) -> bytes:
    """CSV with every digit kept, and an empty cell for NaN."""
    rows = zip(range(first_row, first_row + len(measured)), *measured.T.tolist(), *predictions.T.tolist(), strict=True)
    as_json = msgspec.json.encode(list(rows))  # ten times as fast as Python at writing numbers
    return as_json[2:-2].replace(b"],[", b"\n").replace(b"null", b"") + b"\n"
