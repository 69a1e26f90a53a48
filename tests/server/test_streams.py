"""Streams keep their own traces, and sequence numbers make every message count exactly once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tdserve import Learner
from tests.server.common import PLAIN, STEP, TRACED, WAYS, Session, assert_close, assert_refused, teach, walk


def numbered(seq, stream="s", **changes):
    return STEP | {"stream": stream, "seq": seq} | changes


def assert_expects(answer, seq):
    assert assert_refused(answer, 409, "sequence")["expected"] == seq


@pytest.mark.parametrize("way", WAYS)
def test_the_next_is_applied_a_resend_is_a_duplicate_and_the_rest_is_refused(server, way):
    session = Session(server, **PLAIN)
    messages = [numbered(1), numbered(0), numbered(0), numbered(1), numbered(0), numbered(1, reward=2), numbered(3)]
    early, first, resent, second, resent_later, other_bytes, ahead, third = session.send([*messages, numbered(2)], way)
    assert_expects(early, 0)
    assert_expects(other_bytes, 2)
    assert_expects(ahead, 2)
    assert [(reply["applied"], reply["steps"]) for reply in (first, second, third)] == [(1, 1), (1, 2), (1, 3)]
    assert [resent, resent_later] == [{"applied": 0, "duplicate": True, "steps": steps} for steps in (1, 2)]


def test_a_resend_may_come_by_the_other_transport(server):
    session = Session(server, **PLAIN)
    session.send([numbered(0)], "socket msgpack")
    assert session.learn(numbered(0), binary=True)["duplicate"]


def test_each_stream_of_each_session_counts_for_itself(server):
    for session in (Session(server, **PLAIN), Session(server, **PLAIN)):
        messages = [numbered(0, "a"), numbered(0, "é/\0"), STEP | {"seq": 0}, numbered(1, "a"), numbered(1, "default")]
        assert [reply["steps"] for reply in session.send(messages, "socket json")] == [1, 2, 3, 4, 5]


def test_unnumbered_messages_use_no_number_and_empty_ones_do(server):
    messages = [numbered(0), STEP | {"stream": "s"}, {"transitions": [], "stream": "s", "seq": 1}, numbered(2)]
    for way in ("post json", "socket json"):
        assert [reply["steps"] for reply in Session(server, **PLAIN).send(messages, way)] == [1, 2, 2, 3]


@pytest.mark.parametrize("fault", [{"phi": [1]}, {"rho": -1}, {"transitions": [STEP | {"phi": [1e40] * 3}] * 20}])
def test_a_refused_message_uses_no_number_so_those_behind_it_are_refused(server, fault):
    session = Session(server, **PLAIN)
    faulty = ({} if "transitions" in fault else STEP) | fault | {"stream": "s", "seq": 1}
    messages = [numbered(0), faulty, numbered(2), numbered(3), numbered(1), numbered(2)]
    answers = session.send(messages, "socket msgpack")
    assert answers[1]["code"] != "sequence"
    assert_expects(answers[2], 1)
    assert_expects(answers[3], 1)
    assert [answer.get("steps") for answer in answers] == [1, None, None, None, 2, 3]


def test_the_last_1024_messages_are_recognised(server):
    session = Session(server, **PLAIN)
    session.send([numbered(seq) for seq in range(1030)], "socket json")
    too_old, *resent = session.send([numbered(seq) for seq in range(5, 1030)], "socket json")
    assert_expects(too_old, 1030)
    assert resent == [{"applied": 0, "duplicate": True, "steps": 1030}] * 1024


def test_the_least_recently_used_streams_past_4096_are_forgotten(server):
    session = Session(server, **PLAIN)
    session.send([numbered(0, f"s{n}") for n in range(4096)], "socket json")
    session.learn(numbered(1, "s0"))
    session.learn(numbered(0, "one more"))
    forgotten, used_again, oldest = session.send([numbered(1, "s1"), numbered(2, "s0"), numbered(1, "s2")])
    assert_expects(forgotten, 0)
    assert (used_again["steps"], oldest["steps"]) == (4099, 4100)


def test_copies_of_a_message_that_arrive_at_once_are_learned_once(durable):
    session = Session(durable, **PLAIN)
    messages = [numbered(seq) for seq in range(50)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda way: session.send(messages, way), ["post json", "socket json"] * 2))
    assert [sum(answer["applied"] for answer in copies) for copies in zip(*answers, strict=True)] == [1] * 50
    assert session.get()["steps"] == 50


@pytest.mark.parametrize("ridge", [0.5, "auto"])
def test_three_streams_interleaved_into_lstd_give_the_weights_of_one_after_another(server, ridge):
    settings = {"algorithm": "lstd", "features": 3, "gamma": 0.9, "trace_decay": 0.8, "ridge": ridge}
    random = np.random.default_rng(0)
    walks = {stream: walk(random, 100) for stream in "abc"}
    in_turn = Learner(**settings)
    for transitions in walks.values():
        teach(in_turn, [*transitions[:-1], transitions[-1] | {"truncated": True}])
    remaining = {stream: enumerate(transitions) for stream, transitions in walks.items()}
    order = [(stream, *next(remaining[stream])) for stream in random.permutation(list("abc") * 100).tolist()]

    apart, mixed_up = Session(server, **settings), Session(server, **settings)
    apart.send([transition | {"stream": stream, "seq": seq} for stream, seq, transition in order], "socket json")
    mixed_up.learn([transition for *_, transition in order])
    assert_close(apart.get("state")["theta"], in_turn.state()["theta"])
    assert not np.allclose(mixed_up.get("state")["theta"], in_turn.state()["theta"], atol=1e-3)


@pytest.mark.parametrize("field", ["phi", "observe"])
def test_streams_that_take_turns_on_one_socket_are_learned_in_the_order_sent(on_sqlite, field):
    session, learner, random = Session(on_sqlite, **TRACED), Learner(**TRACED), np.random.default_rng(0)
    messages, expected, counts = [], [], {"a": 0, "b": 0}
    for step in walk(random, 100):
        stream = str(random.choice(["a", "b"]))
        if field == "observe":
            row, _ = step.pop("phi"), step.pop("phi_next")
            expected.append(learner.observe(row, **step, stream=stream).value)
            step["observe"] = row
        else:
            expected.append(learner.learn(**step, stream=stream).value)
        is_numbered = random.random() < 0.8
        messages.append(step | {"stream": stream} | ({"seq": counts[stream]} if is_numbered else {}))
        counts[stream] += is_numbered
    assert_close([reply["value"] for reply in session.send(messages, "socket json")], expected)
    assert_close(session.get("state"), learner.state())
