import json
import time

from numpy.testing import assert_allclose
from websockets.sync.client import connect

from tdserve import Learner
from tdserve.learning.model.streams import MAX_STREAMS as CROWD

TRACED = {"algorithm": "td", "features": 13, "gamma": 0.9, "alpha": 0.01, "trace_decay": 0.8}


def one_by_one(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def part(columns, start, stop=None):
    return {field: column[start:stop] for field, column in columns.items()}


def assert_learned(session, columns, settings=TRACED):
    """The session is where an unbroken in-process run over `columns` ends."""
    learner = Learner(**settings)
    learner.learn_many(**columns)
    weights = session.weights()
    assert weights.steps == len(columns["reward"])
    assert weights.nonzero
    assert_allclose(weights.to_dense(), learner.weights().to_dense(), rtol=1e-9, atol=1e-9)


def crowd_out_streams(server, name):
    """Make the session forget every stream, by CROWD transitions that change no weight."""
    idle = {"phi": {"indices": []}, "reward": 0, "terminated": True}
    with connect(server.socket_url(name), proxy=None, max_queue=None) as connection:
        for number in range(CROWD):
            connection.send(json.dumps(idle | {"stream": f"crowd-{number}"}))
        for _ in range(CROWD):
            assert "applied" in connection.recv()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
