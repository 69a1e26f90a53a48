"""The files that replay writes. Each appears whole or not at all, and never in place of the log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tdserve.learning.jit import Floats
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


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block succeeds."""
    if path.exists() and not path.is_file():
        raise refusal(f"cannot write {path}: it is not a regular file")
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{final.name}.{os.getpid()}.part")
    try:
        file = draft.open("wb")
    except OSError as error:
        raise refusal(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def prediction_lines(first_row: int, measured: Floats, predictions: Floats) -> bytes:
    """CSV with every digit kept, and an empty cell for NaN."""
    rows = enumerate(zip(measured.tolist(), predictions.tolist(), strict=True), first_row)
    return "".join([f"{row},{value},{prediction}\n" for row, (value, prediction) in rows]).replace("nan", "").encode()
