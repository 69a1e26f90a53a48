"""A bad message gets a short error that says where the fault is, and changes nothing."""

import gzip
from math import inf, nan
from urllib.parse import quote

import numpy as np
import pytest

from tdserve import Learner
from tests.server.common import (
    PLAIN,
    STEP,
    TRACED,
    WAYS,
    Session,
    as_columns,
    assert_agrees,
    assert_refused,
    encode,
    raw,
    teach,
    walk,
)

COLUMNS = as_columns([STEP, STEP])


def without(field):
    return {name: value for name, value in STEP.items() if name != field}


def columns(**changes):
    return {"columns": COLUMNS | changes}


# Each is a transition, the field at fault, and words that the error must have.
BAD_TRANSITIONS = [
    (STEP | {"phi": [1, 2, 3, 4]}, "phi", "phi has 4 values; the session has 3 features"),
    (STEP | {"phi_next": [1]}, "phi_next", "3 features"),
    (STEP | {"phi_next": []}, "phi_next", ""),
    (STEP | {"phi": [[1, 2, 3], [4, 5, 6]]}, "phi", ""),
    (STEP | {"phi": [[1, 2], [3]]}, "phi", ""),
    (without("phi"), "phi", "missing"),
    (without("reward"), "reward", "missing"),
    (without("phi_next"), "phi_next", "terminated"),
    (without("phi_next") | {"truncated": True}, "phi_next", "terminated"),
    (STEP | {"reward": [1, 2]}, "reward", ""),
    (STEP | {"reward": []}, "reward", ""),
    (STEP | {"reward": None}, "reward", "null"),
    (STEP | {"rho": None}, "rho", "null"),
    (STEP | {"phi_next": None, "terminated": True}, "phi_next", "null"),
    (STEP | {"phi": [1, None, 3]}, "phi[1]", "null"),
    (STEP | {"reward": "1"}, "reward", "quotes"),
    (STEP | {"phi": [1, 2, "3"]}, "phi[2]", "quotes"),
    (STEP | {"rho": True}, "rho", "terminated"),
    (STEP | {"terminated": "false"}, "terminated", ""),
    (STEP | {"terminated": 2}, "terminated", ""),
    (STEP | {"truncated": 0.5}, "truncated", ""),
    (STEP | {"reward": 1.1e50}, "reward", "1e50"),
    (STEP | {"phi_next": [0, -1e51, 0]}, "phi_next[1]", "1e50"),
    (STEP | {"phi": {"indices": [0, 1], "values": [1, 1e60]}}, "phi.values[1]", "1e50"),
    (STEP | {"rho": -0.1}, "rho", "at least 0"),
    (STEP | {"gamma": 1.5}, "gamma", ""),
    (STEP | {"gamma": -0.5}, "gamma", ""),
    (STEP | {"phi": {"indices": [0, 3]}}, "phi.indices[1]", "index_base"),
    (STEP | {"phi_next": {"indices": [-1]}}, "phi_next.indices[0]", ""),
    (STEP | {"phi": {"indices": [1.5]}}, "phi.indices[0]", "whole"),
    (STEP | {"phi": {"indices": [2**32]}}, "phi.indices[0]", ""),
    (STEP | {"phi": {"indices": [0, 1], "values": [1]}}, "phi.values", ""),
    (STEP | {"phi": {"values": [1]}}, "phi.indices", ""),
    (STEP | {"phi": {"indices": [0], "value": [1]}}, "phi.value", "values"),
    (STEP | {"done": True}, "done", "terminated"),
    (STEP | {"done": True}, "done", "truncated"),
    (STEP | {"next_phi": [0, 1, 0]}, "next_phi", "phi_next"),
    (STEP | {"rewrad": 1}, "rewrad", "reward"),
    (STEP | {"obs": [1]}, "obs", "encoder"),
]
BAD_MESSAGES = [
    (columns(reward=[1, 2, 3]), "columns.phi", "3"),
    (columns(rho=[1]), "columns.rho", ""),
    (columns(rho=[1, -1]), "columns.rho[1]", ""),
    (columns(phi=[[1, 2, 3], [1, 2]]), "columns.phi[1]", "3 features"),
    (columns(phi_next=[[1, 2, 3], []]), "columns.phi_next[1]", ""),
    (columns(phi=[[1, 2, 3], [1, 2, 1e99]]), "columns.phi[1][2]", "1e50"),
    (columns(reward=[1, None]), "columns.reward[1]", "null"),
    (columns(done=[0, 1]), "columns.done", "terminated"),
    (columns(phi={"indptr": [0, 1, 2], "indices": [0, 3]}), "columns.phi[1].indices[0]", "index_base"),
    (columns(phi={"indptr": [0, 2], "indices": [0, 1]}), "columns.phi", ""),
    *(
        (columns(phi={"indptr": indptr, "indices": [0, 1]}), "columns.phi.indptr", "")
        for indptr in ([], [1, 2, 3], [0, 1, 1], [0, 1, 3], [0, 3, 2], [0, -1, 2])
    ),
    ({"columns": without("reward")}, "columns.reward", "missing"),
    ({"columns": COLUMNS, "transitions": [STEP]}, "columns", ""),
    (columns() | {"count": 3}, "columns.phi", "3 rows"),
    (columns() | {"count": -1}, "count", ""),
    (columns() | {"each": "yes"}, "each", ""),
    (STEP | {"each": True}, "each", "columns"),
    (STEP | {"observe": [1, 0, 2]}, "phi", "observe"),
    ([{"observe": [1, 0, 2]}], "transitions[0].observe", "columns"),
    ({"observe": [1, 0, 2], "time": 0}, "time", "signals"),
    ({"observe": [1, 0, 2], "terminated": None}, "terminated", "null"),
    ({"columns": {"observe": [[1, 0, 2]] * 2}}, "columns.reward[1]", "missing"),
    ({"transitions": [STEP], "rho": 2}, "rho", ""),
    ({"transitions": [STEP | {"seq": 0}]}, "transitions[0].seq", ""),
    ([STEP, [STEP]], "transitions[1]", ""),
    ({}, None, "missing"),
    *((STEP | {"seq": seq}, "seq", "") for seq in (-1, 0.5, "0", None, 1e300)),
    *((STEP | {"stream": stream}, "stream", "") for stream in ("", 7, None, "s" * 10_000)),
    *((scalar, None, "") for scalar in (1, "text", True)),
]
BAD_MSGPACK = [
    (STEP | {"reward": nan}, "reward", "finite"),
    (STEP | {"rho": inf}, "rho", "finite"),
    (STEP | {"terminated": nan}, "terminated", ""),
    (STEP | {"seq": nan}, "seq", ""),
    ([STEP, STEP | {"phi_next": [0, -inf, 0]}], "transitions[1].phi_next[1]", "finite"),
    (STEP | {"phi": {"indices": [nan]}}, "phi.indices[0]", ""),
    (STEP | {"phi": raw([1, 2])}, "phi", "3 features"),
    (columns(phi=raw([[1, 2, 3], [1, nan, 3]])), "columns.phi[1][1]", "finite"),
    (columns(phi=raw([1] * 6)[:-1]), "columns.phi", "bytes"),
    (columns(phi=raw([1] * 6, "<f4")), "columns.phi", ""),
    (columns(phi=raw([1] * 9)), "columns.phi", ""),
    (columns(terminated=bytes([0, 2])), "columns.terminated[1]", ""),
    (columns(terminated=raw([0, 1])), "columns.terminated", ""),
    (columns(phi={"indptr": raw([0, 1, 2], "<i8"), "indices": raw([0, 1], "<i8")}), "columns.phi.indptr", ""),
    (columns(phi={"indptr": [0, 1, 2], "indices": raw([0, -(2**31)], "<i4")}), "columns.phi[1].indices[0]", ""),
    (b"", None, "empty"),
    (encode(STEP, True)[:-2], None, "MessagePack"),
    (encode(STEP, True) + b"\0", None, "MessagePack"),
    (b"\xdd\xff\xff\xff\xff", None, "MessagePack"),
    (b"\x91" * 100_000, None, ""),
    (encode(STEP), None, "JSON"),
]
BAD_JSON = [
    (b"", None, "empty"),
    (b'{"phi": [1, 0, 2], "reward": 1,, }', None, "byte 31"),
    (b'\xef\xbb\xbf{"phi": [1, 0, 2], "reward": 1,, }', None, "byte 34"),
    (b'{"phi": [1, 0', None, "byte 13"),
    *(
        (b'{"phi": [1, 0, 2], "terminated": true, "reward": %b}' % number, "reward", hint)
        for number, hint in ((b"NaN", "NaN"), (b"-Infinity", "-inf"), (b"1e999", "finite"), (b"1" + b"0" * 400, "1e50"))
    ),
    (encode([STEP, STEP]).replace(b"0]}]", b"NaN]}]"), "transitions[1].phi_next[2]", "NaN"),
    (encode(columns(reward=[1, 7])).replace(b"7", b"NaN"), "columns.reward[1]", "NaN"),
    (b'{"phi": [1, 0, 2], "reward": nan}', None, "NaN"),
    (gzip.compress(encode(STEP)), None, "compressed"),
    (encode(STEP) * 2, None, "byte"),
    (b"[" * 100_000, None, ""),
    (b'{"stream": "\\ud800"}', None, ""),
    (quote(encode(STEP)).encode(), None, "URL-encoded"),
    (b"phi=1&phi=0&phi=2&reward=1", None, "URL-encoded"),
]


@pytest.fixture(scope="module")
def refuses(server):
    session = Session(server, **TRACED)
    session.learn(STEP)
    before = session.snapshot()

    def check(message, field, hint, ways):
        for way in ways:
            assert_refused(session.send([message], way)[0], 422, field=field, hint=hint)
        assert session.snapshot() == before

    return check


def short(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(("transition", "field", "hint"), BAD_TRANSITIONS, ids=short)
def test_a_bad_transition_alone_or_among_good_ones(refuses, transition, field, hint):
    refuses(transition, field, hint, ["post json", "socket msgpack"])
    refuses([STEP, STEP, STEP, transition, STEP], f"transitions[3].{field}", hint, ["post msgpack"])
    refuses({"transitions": [STEP, transition], "seq": 0}, f"transitions[1].{field}", hint, ["post json"])


@pytest.mark.parametrize(("message", "field", "hint"), BAD_MESSAGES, ids=short)
def test_a_bad_message(refuses, message, field, hint):
    refuses(message, field, hint, ["post msgpack", "socket json"])


@pytest.mark.parametrize(("message", "field", "hint"), BAD_MSGPACK, ids=short)
def test_bad_messagepack(refuses, message, field, hint):
    refuses(message, field, hint, ["post msgpack", "socket msgpack"])


@pytest.mark.parametrize(("message", "field", "hint"), BAD_JSON, ids=short)
def test_bad_json(refuses, message, field, hint):
    refuses(message, field, hint, ["post json", "socket json"])


def test_messagepack_sent_as_json_gets_a_hint(refuses):
    refuses(encode(STEP, True), None, "application/msgpack", ["post json"])


def test_an_error_never_echoes_the_body(refuses):
    long = "x" * 100_000
    for message in ({long: 1}, STEP | {"reward": long}, STEP | {"phi": {long: 1}}, STEP | {"phi": [7] * 100_000}):
        refuses(message, None, "", WAYS)


def test_a_fault_at_the_end_of_a_long_message_undoes_all_of_it(refuses):
    rows = np.full((100_000, 3), 0.1)
    faulty = rows.copy()
    faulty[-1, 2] = nan
    message = {"columns": {"phi": raw(rows), "reward": raw(rows[:, 0]), "phi_next": raw(faulty)}}
    refuses(message, "columns.phi_next[99999][2]", "finite", ["post msgpack"])


BLOW_UP = [{"phi": [1e40, 0, 0], "reward": 1e40, "phi_next": [0, 0, 0]}] * 20


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "settings", [TRACED, PLAIN | {"algorithm": "l1td", "eta": 0.01}, PLAIN | {"algorithm": "ilstd"}]
)
def test_a_message_that_would_blow_up_is_refused_whole(server, settings, way):
    session, learner = Session(server, **settings), Learner(**settings)
    transitions = walk(np.random.default_rng(0), 30)
    parts = transitions[:10], transitions[10:20] + BLOW_UP, transitions[20:]
    _, refusal, last = session.send(parts, way)
    assert_refused(refusal, 409, "diverged", hint="reset")
    assert "smaller" in refusal["detail"] and last["steps"] == 20
    teach(learner, parts[0] + parts[2])
    assert_agrees(session, learner)


def test_diagnostics_that_overflow_cause_no_refusal(server):
    session = Session(server, **PLAIN)
    session.learn([{"phi": [1e50, 0, 0], "reward": 1e50, "terminated": True}] * 3)
    assert session.get()["steps"] == 3
    assert 1e200 < abs(session.get("weights")["values"][0]) < inf


@pytest.mark.parametrize("way", ["socket json", "socket msgpack"])
def test_faulty_messages_among_many_sent_ahead_refuse_only_themselves(server, way):
    session, learner, random = Session(server, **TRACED), Learner(**TRACED), np.random.default_rng(1)
    faults = [(message, 422, field) for message, field, _ in BAD_TRANSITIONS] + [
        (BLOW_UP, 409, None),
        (b"{", 422, None),
    ]
    messages, refusals = walk(random, 1500), {}
    for place, (message, *refusal) in zip(random.choice(1500, len(faults), replace=False), faults, strict=True):
        messages[place], refusals[place] = message, refusal
    for place, answer in enumerate(session.send(messages, way)):
        if place in refusals:
            assert_refused(answer, refusals[place][0], field=refusals[place][1])
        else:
            reply = learner.learn(**messages[place])
            expected = {"applied": 1, "steps": reply.steps, "value": reply.value, "td_error": reply.td_error}
            assert answer == pytest.approx(expected, rel=1e-9, abs=1e-9)
    assert_agrees(session, learner)
