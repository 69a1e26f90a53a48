"""A sender that waits for each reply takes a shorter way through the server, which must give the same answers."""

import msgspec
import numpy as np
import pytest

from tdserve import Learner
from tests.server.common import (
    PLAIN,
    STEP,
    TILED,
    TRACED,
    Session,
    assert_agrees,
    assert_close,
    assert_refused,
    encode,
    read_frame,
    send_frame,
    start_request,
    teach,
    walk,
)
from tests.server.test_store import full_disk, needs_prlimit

WIDE = PLAIN | {"features": 200, "alpha": 0.001}  # whose JSON is long, and whose journal soon needs a checkpoint
CASES = [(TRACED, 3, "phi"), (WIDE, 200, "phi"), ({"features": 3, "gamma": 0.9}, 3, "phi"), (TILED, 1, "obs")]


def ask(connection, message):
    send_frame(connection, message)
    return read_frame(connection)


def test_replies_and_what_survives_a_kill_are_those_of_the_learner(on_sqlite):
    pairs = []
    for settings, width, row in CASES:
        session, learner = Session(on_sqlite, **settings), Learner(**settings)
        pairs.append((session, learner))
        with session.connect() as connection:
            for n, step in enumerate(walk(np.random.default_rng(0), 200, width, row)):
                stream = "ab"[n % 2]
                envelope = {"stream": stream, "seq": n // 2}
                if n % 20 > 13:
                    found = ask(connection, {"observe": step[row], "reward": step["reward"]} | envelope)
                    expected = learner.observe(step[row], step["reward"], stream=stream)
                else:
                    found, expected = ask(connection, step | envelope), learner.learn(**step, stream=stream)
                assert_close(found, msgspec.to_builtins(expected))
            assert_close(ask(connection, {"predict": {row: step[row]}})["value"], learner.predict(step[row]))
        assert_agrees(session, learner)
    on_sqlite.kill()
    on_sqlite.start()
    for session, learner in pairs:
        assert_agrees(session, learner)


@pytest.mark.parametrize("fault", [{"rho": -1}, {"phi": [1e60, 0, 0]}, {"phi": {"indices": [3]}}, {"seq": 9}])
def test_a_refusal_changes_nothing(on_sqlite, fault):
    session, learner = Session(on_sqlite, **TRACED), Learner(**TRACED)
    with session.connect() as connection:
        for seq, step in enumerate(walk(np.random.default_rng(0), 8)):
            assert ask(connection, STEP | {"seq": seq} | fault)["status"] in (409, 422)
            assert ask(connection, step | {"seq": seq})["steps"] == learner.learn(**step).steps
            assert ask(connection, step | {"seq": seq})["duplicate"]
    assert_agrees(session, learner)


@needs_prlimit
def test_a_step_that_cannot_be_stored_is_refused_and_never_seen(on_sqlite):
    session, learner = Session(on_sqlite, **TRACED), Learner(**TRACED)
    steps = walk(np.random.default_rng(0), 20)
    with session.connect() as connection:
        for step in steps:
            ask(connection, step)
        teach(learner, steps)
        with full_disk(on_sqlite):
            assert_refused(ask(connection, STEP), 503, "unavailable")
            assert_agrees(session, learner)
        assert ask(connection, STEP)["steps"] == 21


def test_pipelined_posts_are_answered_in_order_up_to_the_one_that_closes(on_sqlite):
    session = Session(on_sqlite, **PLAIN)
    session.send([STEP] * 20)
    path, good, bad = f"{session.path}/transitions", encode(STEP), encode(STEP | {"rho": -1})
    later = b"".join(
        b"POST %b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (path.encode(), header, len(body), body)
        for header, body in ((b"", bad), (b"host: evil.test\r\n", good), (b"", good), (b"connection: close\r\n", good))
    )
    with start_request(on_sqlite, "POST", path, {"content-length": len(good)}, good + later) as connection:
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [int(response[:3]) for response in responses] == [200, 422, 403, 200, 200]
    assert session.get()["steps"] == 23
