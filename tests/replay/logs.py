"""Small logs for the tests, and ways to run them."""

from datetime import datetime, timedelta

import numpy as np

from tdserve.replay.reading import log
from tdserve.replay.reading.table import Spelling

START = datetime(2024, 1, 11, 6)


def moments(count, minutes=30):
    return [START + timedelta(minutes=minutes * row) for row in range(count)]


def as_csv(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *rows])


def open_log(folder, text, target="level", time=None, inputs=(), key=None, **spelling):
    path = folder / "log.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return log.open_log(path, log.Choices([target], inputs, time, key), Spelling(**spelling))


def read(opened):
    """The whole log's target, inputs and seconds."""
    chunks = list(opened.chunks())
    seconds = None if chunks[0].seconds is None else np.concatenate([chunk.seconds for chunk in chunks])
    values = np.vstack([chunk.values for chunk in chunks])
    return values[:, opened.targets[0]], np.delete(values, opened.targets[0], axis=1), seconds


def outcomes(values, gamma):
    """Each row's discounted future by its definition, the last value standing for all that follow it."""
    future, result = values[-1], []
    for value in values[::-1]:
        result.append(future)
        future = (1 - gamma) * value + gamma * future
    return np.array(result[::-1])
