"""The files that replay writes. None may take the place of the log."""

import os
from pathlib import Path

from tdserve.learning.kernels.jit import Floats
from tdserve.replay.problems import refusal

PREDICTIONS_HEADER = b"row,value,prediction\n"


def check_distinct(paths: dict[str, Path | None]) -> None:
    """Refuse two roles for one file, under whatever names."""
    given = [(role, path) for role, path in paths.items() if path is not None]
    for at, (role, path) in enumerate(given):
        for other_role, other in given[:at]:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else os.path.realpath(path) == os.path.realpath(other):
                raise refusal(f"{role} would overwrite {other_role} ({other}); choose another name")


def prediction_lines(first_row: int, measured: Floats, predictions: Floats) -> bytes:
    """CSV with every digit kept, and an empty cell for NaN."""
    rows = enumerate(zip(measured.tolist(), predictions.tolist(), strict=True), first_row)
    return "".join([f"{row},{value},{prediction}\n" for row, (value, prediction) in rows]).replace("nan", "").encode()
