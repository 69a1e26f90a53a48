"""No input gets a 500, stops the server or leaves a traceback in its log."""

import copy
import math
import random

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.server.common import PLAIN, STEP, TILED, TRACED, Session, answer_of, assert_refused, encode, raw
from tests.server.test_spellings import RAW_SPELLINGS, SPELLINGS

OBSERVED = [
    {"obs": [0.5], "reward": 1, "obs_next": [0.1]},
    {"columns": {"obs": [[0.5], [0.1]], "reward": [1, 0], "obs_next": [0.1, 0], "terminated": [0, 1]}},
    {"observe": [0.5], "reward": 1},
    {"predict": {"obs": 0.5, "fresh": False}},
]
MESSAGES = [other for _, other in (SPELLINGS | RAW_SPELLINGS).values()]
MANY = PLAIN | {"features": ["a", "b", "c"], "predictions": [{"name": "near"}, {"name": "far", "gamma": 0.99}]}
FOR_MANY = [
    {"observe": {"a": 1, "c": 2}, "reward": [1, 2], "gamma": [0.5, 0.9]},
    {"observe": [1, 0, 2], "reward": 1, "truncated": True},
    {"observe": [], "reward": [1, 2], "terminated": True},
    {"observe": {"dtype": "float32", "data": raw([1, 0, 2], "<f4")}, "reward": raw([1, 2]), "raw": True},
    {"columns": {"observe": [[1, 0, 2], {"b": 1}], "reward": [[1, 2], [3, 4]]}, "count": 2, "each": True},
    {"columns": {"phi": raw(range(9)), "phi_next": "shifted", "reward": raw(range(4))}, "count": 2},
    STEP | {"reward": [1, 2], "rho": [1, 0.5]},
]
SINGLE = [
    {"observe": [1, 0, 2], "reward": 1, "rho": 2, "terminated": False},
    {"observe": {"indices": [1]}, "reward": 0},
]
ODD = [None, True, "", "auto", 0, -1, 1, 3, 0.5, 2**31 - 1, -(2**31), 2**63, 1e50, -1e308, 5e-324, math.nan, math.inf]
ODD += [[], [[]], [[], []], [0], [[1, 2], [3]], [[[1]]], {}, {"indices": []}, {"indices": [0], "indptr": [0, 0, 1]}]
ODD += [b"", b"\1", raw([1]), raw([math.nan] * 3), raw([0, 2**31 - 1, -5], "<i4")]
LSTD = {"algorithm": "lstd", "features": 3, "gamma": 0.9, "trace_decay": 0.5, "index_base": 1}


def mutated(value, chance):
    """The value with one part, at any depth, replaced, dropped, repeated or moved."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.15:
        return chance.choice(ODD)
    value, roll = copy.copy(value), chance.random()
    place, other = chance.choices(list(value) if isinstance(value, dict) else range(len(value)), k=2)
    if roll < 0.1:
        del value[place]
    elif roll < 0.2:
        value[place] = value[other]
    elif roll < 0.25 and isinstance(value, list):
        value.append(value[place])
    else:
        value[place] = mutated(value[place], chance)
    return value


def bodies(examples, count, binary):
    chance = random.Random(0)
    for _ in range(count):
        value = chance.choice(examples)
        for _ in range(chance.randrange(3)):
            value = mutated(value, chance)
        body = bytearray(encode(value, binary))
        if chance.random() < 0.3:
            start = chance.randrange(len(body) + 1)
            body[start : start + chance.randrange(3)] = [chance.randrange(256 if binary else 128)]
        yield bytes(body)


def check_answers(session, messages, way):
    """Every message is learned or refused, and the steps are those of the learned ones."""
    steps = session.ok("POST", "reset")["steps"]
    answers = session.send(messages, way)
    for message, answer in zip(messages, answers, strict=True):
        if "status" in answer:
            assert assert_refused(answer, answer["status"])["status"] in (409, 422), message
        else:
            steps += answer["applied"]
            assert answer["steps"] == steps, message
    state = session.call("GET", "state", **{"prediction": "far"} if "predictions" in session.get() else {})
    assert state.status_code == 409 or (state.json()["steps"] == steps and "null" not in state.text)
    return answers


@pytest.mark.parametrize("way", ["socket json", "socket msgpack"])
@pytest.mark.parametrize(
    ("kind", "examples"), [(TRACED, MESSAGES), (LSTD, MESSAGES), (TILED, OBSERVED), (MANY, FOR_MANY)], ids="abcd"
)
def test_messages_that_are_nearly_right(small, kind, examples, way):
    answers = check_answers(Session(small, **kind), list(bodies(examples, 1000, "msgpack" in way)), way)
    assert 50 < sum("applied" in answer for answer in answers) < 950


@pytest.mark.parametrize("way", ["socket json", "socket msgpack"])
@pytest.mark.parametrize(
    ("kind", "examples"), [(PLAIN, SINGLE), (TILED, [OBSERVED[2]]), (MANY, FOR_MANY[:4])], ids="abc"
)
def test_messages_that_arrive_together_are_answered_as_if_they_had_come_apart(small, kind, examples, way):
    chance, binary, messages = random.Random(0), "msgpack" in way, []
    for odd in bodies(examples, 150, binary):
        messages += [encode(chance.choice(examples), binary), odd, b""]
    apart = [part for message in messages for part in (message, b"")]  # a refusal ends any run

    def outline(answers):
        return [(answer.get("field"), answer.get("code"), answer.get("steps")) for answer in answers]

    together = Session(small, **kind | {"alpha": 1e-200}).send(messages, way)
    assert outline(together) == outline(Session(small, **kind | {"alpha": 1e-200}).send(apart, way)[::2])


@pytest.mark.parametrize("binary", [False, True])
def test_settings_and_queries_that_are_nearly_right(small, binary):
    session, scratch = Session(small, **TRACED), Session(small)
    queries = [{"phi": STEP["phi"]}, {"columns": {"phi": {"indptr": [0, 1, 2], "indices": [0, 2], "values": [1, 2]}}}]
    changes = [{"alpha": {"initial": 0.1, "offset": 10, "power": 1}, "beta": 0.1}]
    kinds = [TILED, TRACED | changes[0] | {"features": ["a", "b", "c"], "theta0": [1, 2, 3]}]
    for target, method, route, examples in (
        (session, "POST", "predict", [*queries, {"columns": {"phi": [STEP["phi"]] * 2}}]),
        (session, "PATCH", "", changes),
        (scratch, "PUT", "", kinds),
    ):
        for body in bodies(examples, 120, binary):
            response = target.call(method, route, body, binary)
            assert response.is_success or answer_of(response)["status"] in (409, 422), body
            if response.status_code == 201:
                scratch.call("DELETE")


def test_any_raw_bytes_and_any_csr(small):
    session = Session(small, **TRACED)
    integers = st.lists(st.integers(-1, 4) | st.integers(-(2**31), 2**31 - 1), max_size=4)
    whole = integers | integers.map(lambda numbers: raw(numbers, "<i4")) | st.binary(max_size=9)
    floats = st.lists(st.floats(), max_size=6).map(raw) | st.binary(max_size=24)
    indptr = whole | st.sampled_from([[0, 0, 0], [0, 1, 2], [0, 0, 3]])
    rows = floats | st.fixed_dictionaries({"indptr": indptr, "indices": whole}, optional={"values": floats})
    parts = {"phi": rows, "phi_next": rows | st.just(raw([0] * 6)), "reward": st.just(raw([1, 2])) | floats}
    columns = st.fixed_dictionaries(parts, optional={"terminated": st.binary(max_size=2)})

    @settings(max_examples=25)
    @given(st.lists(st.fixed_dictionaries({"columns": columns}) | st.binary(), min_size=15, max_size=15))
    def check(messages):
        check_answers(session, messages, "socket msgpack")

    check()


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(small):
    schema = schemathesis.openapi.from_url(f"{small.url}/openapi.json")
    checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 12
    for operation in operations:
        session = Session(small, **PLAIN)
        name = {"path_parameters": {"name": session.name}} if "{name}" in operation.path else {}
        modes = list(schemathesis.GenerationMode) if list(operation.body) or list(operation.query) else []

        @settings(max_examples=20, phases=[Phase.generate])
        @given(st.one_of([operation.as_strategy(mode, **name) for mode in modes] or operation.as_strategy(**name)))
        def check(case):
            case.call_and_validate(checks=checks)

        check()
