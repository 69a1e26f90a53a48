"""Small logs for the tests, and ways to run them."""

from datetime import datetime, timedelta

import numpy as np

from tdserve.replay.log import Log
from tdserve.replay.table import Spelling

START = datetime(2024, 1, 11, 6)


def moments(count, minutes=30):
    return [START + timedelta(minutes=minutes * row) for row in range(count)]


def as_csv(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *rows])


def open_log(folder, text, target="level", time=None, inputs=(), **spelling):
    path = folder / "log.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Log(path, target, Spelling(**spelling), time, inputs)


def read(log):
    """The whole log's target, inputs and seconds."""
    chunks = list(log.chunks())
    seconds = None if chunks[0].seconds is None else np.concatenate([chunk.seconds for chunk in chunks])
    return np.concatenate([chunk.target for chunk in chunks]), np.vstack([chunk.inputs for chunk in chunks]), seconds


def outcomes(values, gamma):
    """Each row's discounted future by its definition, the last value standing for all that follow it."""
    future, result = values[-1], []
    for value in values[::-1]:
        result.append(future)
        future = (1 - gamma) * value + gamma * future
    return np.array(result[::-1])
