"""Observations, many predictions, readings and raw forms over the wire, held against the in-process learner."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest

from tdserve import Learner
from tests.server.common import (
    PLAIN,
    STEP,
    TRACED,
    WAYS,
    Session,
    assert_close,
    assert_refused,
    encode,
    raw,
    read_frame,
    send_frame,
    start_request,
)
from tests.servers import Server

MIB = 2**20
MANY = TRACED | {"predictions": [{"name": "a"}, {"name": "b"}, {"name": "far", "gamma": 0.99}]}
SIGNALS = {"signals": ["temp", "supply"], "horizons": [1, 10]}


def observations(count, rewards=None):
    """Episodes end both ways, some with a blank row, and begin with or without a reward."""
    random, made, begins = np.random.default_rng(0), [], True
    for _ in range(count):
        message = {"observe": random.normal(size=3).tolist(), "reward": random.normal(size=rewards)}
        message["reward"] = np.asarray(message["reward"]).tolist()
        if begins and random.random() < 0.5:
            del message["reward"]
        flag = None if begins else random.choice(["terminated", "truncated", None], p=[0.1, 0.1, 0.8])
        made.append(message | ({flag: True} if flag else {}))
        begins = flag is not None
    return made


def as_sent(reply):
    shown = {name: value for name, value in msgspec.structs.asdict(reply).items() if value is not None}
    return {name: np.asarray(value).tolist() for name, value in shown.items() if value is not False}


def observe(learner, message):
    fields = {name: value for name, value in message.items() if name not in ("observe", "seq")}
    return as_sent(learner.observe(message["observe"], **fields))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["plain", "mixed", "many"])
def test_each_observation_is_answered_as_the_learner_answers_it(server, kind, way):
    settings, messages = MANY if kind == "many" else TRACED, observations(60, 3 if kind == "many" else None)
    for seq, message in enumerate(messages):
        message["seq"] = seq
        if kind == "mixed" and (message.get("terminated") or seq % 7 == 0):
            message["observe"] = [] if message.get("terminated") else {"indices": [seq % 3]}
    session, learner = Session(server, **settings), Learner(**settings)
    expected = [observe(learner, message) for message in messages]
    if kind == "plain" and way == "socket msgpack":
        messages = [message | {"observe": raw(message["observe"])} for message in messages]
    assert_close(session.send(messages, way), expected)
    assert session.send(messages[-3:], way) == [{"applied": 0, "steps": learner.steps, "duplicate": True}] * 3
    assert {reply["applied"] for reply in expected} == {0, 1}


def test_a_faulty_observation_among_many_refuses_only_itself(server):
    messages, learner = observations(40), Learner(**TRACED)
    expected = [observe(learner, message) for message in messages]
    place = next(n for n in range(20, 40) if expected[n]["applied"])
    for fault, field in (({"reward": None}, "reward"), ({"rho": True}, "rho"), ({"observe": [1]}, "observe")):
        sent = [*messages[:place], messages[place] | fault, *messages[place:]]
        answers = Session(server, **TRACED).send(sent, "socket json")
        assert_refused(answers.pop(place), 422, field=field)
        assert_close(answers, expected)


def test_the_last_row_and_the_numbers_survive_a_kill(on_sqlite):
    session, learner = Session(on_sqlite, **MANY), Learner(**MANY)
    messages = [message | {"seq": seq} for seq, message in enumerate(observations(30, 3))]
    expected = [observe(learner, message) for message in messages]
    place = next(n for n in range(15, 30) if expected[n]["applied"])
    session.send(messages[:place], "socket msgpack")
    on_sqlite.kill()
    on_sqlite.start()
    resent, *rest = session.send(messages[place - 1 :], "socket msgpack")
    assert resent["duplicate"]
    assert_close(rest, expected[place:])


@pytest.mark.parametrize("settings", [TRACED, MANY], ids=["one", "many"])
def test_each_gives_every_rows_value_in_lists_or_raw(server, settings):
    random = np.random.default_rng(0)
    rows, rewards = random.normal(size=(21, 3)), random.normal(size=(21, 3) if settings is MANY else 21)
    steps = {"phi": rows[:-1], "reward": rewards[1:], "phi_next": rows[1:]}
    for columns, values in (
        ({"observe": rows, "reward": rewards}, Learner(**settings).observe_many(rows, rewards)),
        (steps, Learner(**settings).predict_and_learn(**steps)),
    ):
        listed = {"columns": {field: column.tolist() for field, column in columns.items()}, "each": True}
        reply = Session(server, **settings).learn(listed)
        assert_close(reply["values"], values)
        assert_close([reply["applied"], reply["value"] == reply["values"][-1]], [20, True])
        packed = {"columns": {field: raw(column) for field, column in columns.items()}, "count": len(values)}
        reply = Session(server, **settings).learn(packed | {"each": True, "raw": True}, binary=True)
        assert_close(np.frombuffer(reply["values"]).reshape(values.shape), values)
        assert isinstance(reply["value"], bytes if settings is MANY else float)


@pytest.mark.parametrize("way", WAYS)
def test_readings_with_gaps_and_times(server, way):
    readings = [{"observe": {"temp": 20 + n % 5, "supply": n if n > 3 else None}, "time": 1.8e9 + n} for n in range(30)]
    readings[7] = {"observe": [None, 7], "time": "2027-01-15T08:00:07"}
    readings[9] = {"observe": {"temp": 21}}
    learner = Learner(**SIGNALS)
    expected = np.array([observe(learner, reading)["value"] for reading in readings])
    replies = Session(server, **SIGNALS).send(readings, way)
    assert replies[0]["value"][2:] == [None, None] and None not in replies[-1]["value"]
    np.testing.assert_allclose(np.array([reply["value"] for reply in replies], float), expected, 1e-9)


@pytest.mark.parametrize("way", ["socket json", "socket msgpack"])
def test_a_question_may_ask_for_the_standard_error(server, way):
    settings, random = {"features": 3, "gamma": 0.5}, np.random.default_rng(0)
    rows, rewards = random.normal(size=(200, 3)) * [1, 1, 0], random.normal(size=200)
    session, learner = Session(server, **settings), Learner(**settings)
    session.learn({"columns": {"observe": rows.tolist(), "reward": rewards.tolist()}})
    learner.observe_many(rows, rewards)
    seen, unseen = session.send([{"predict": {"phi": row, "stderr": True}} for row in ([1, 0, 0], [0, 0, 1])], way)
    assert_close([seen["value"], seen["stderr"]], learner.predict([1, 0, 0], stderr=True), 1e-6)
    assert unseen["stderr"] is None
    assert_refused(Session(server, **PLAIN).send([{"predict": {"phi": [1, 0, 0], "stderr": True}}], way)[0], 422)


def test_long_replies_to_short_messages_are_all_answered_or_refused(server):
    session = Session(server, **PLAIN, predictions=[{"name": f"p{n}"} for n in range(5000)])
    replies = session.send([STEP | {"raw": True, "seq": seq} for seq in range(40)], "socket msgpack")
    assert [(reply["steps"], len(reply["value"])) for reply in replies] == [(n + 1, 40_000) for n in range(40)]
    columns = {"observe": [[1, 0, 0]] * 1000, "reward": [0] * 1000}
    assert_refused(session.call("POST", "transitions", {"columns": columns, "each": True}), 413, field="each")


@pytest.mark.parametrize(
    "rows", [np.random.default_rng(0).normal(size=(41, 3)), np.eye(3)[np.arange(41) % 3]], ids=["dense", "one-hot"]
)
def test_float32_columns_are_learned_if_typed_and_refused_if_bare(server, rows):
    rows = rows.astype("<f4")
    columns = {"phi": rows[:-1], "reward": rows[1:, 0], "phi_next": rows[1:]}
    session, learner = Session(server, **PLAIN), Learner(**PLAIN)
    bare = {field: column.tobytes() for field, column in columns.items()}
    for message in (
        {"columns": bare},
        {"columns": bare, "count": 40},
        {"columns": bare | {"terminated": bytes(40)}},
        {"columns": bare | {"reward": columns["reward"].tolist()}},
    ):
        assert_refused(session.call("POST", "transitions", message, True), 422)
    typed = {field: {"dtype": "float32", "data": data} for field, data in bare.items()}
    assert session.learn({"columns": typed, "count": 40}, binary=True)["steps"] == 40
    learner.learn_many(**columns)
    assert_close(session.get("state"), learner.state())


def test_bare_float64_columns_are_never_taken_for_float32(server):
    random, session = np.random.default_rng(0), Session(server, **PLAIN | {"alpha": 1e-30})
    kinds = [random.normal(size=300).astype("f4"), np.arange(300), np.arange(300) / 10, np.exp(-np.arange(300) * 2.5)]
    kinds += [np.full(300, 0.3), np.zeros(300), *(1.8e9 + 64 * n + np.arange(300) / 1000 for n in range(16))]
    messages = [{"columns": {"phi": raw(x), "reward": raw(x[:100]), "phi_next": raw(x)}} for x in kinds]
    assert [reply.get("applied") for reply in session.send(messages, "socket msgpack")] == [100] * len(kinds)


def test_a_first_message_is_recognised_after_its_stream_is_forgotten(on_sqlite):
    session, first = Session(on_sqlite, **PLAIN), STEP | {"stream": "mine", "seq": 0}
    session.send([first, *(STEP | {"stream": f"other {n}"} for n in range(4096))], "socket json")
    copy = Session(on_sqlite)
    copy.ok("PUT", "snapshot", session.snapshot())
    for holder in (session, copy):
        resent, second = holder.send([first, first | {"seq": 1}], "socket json")
        assert resent == {"applied": 0, "steps": 4097, "duplicate": True}
        assert_refused(second, 409, "sequence", hint="forgotten")
        assert holder.get()["diagnostics"]["forgotten_streams"] == 1
    assert session.learn(first | {"reward": 2})["steps"] == 4098


def test_a_handshake_as_firefox_writes_it(server):
    headers = {"connection": "keep-alive, Upgrade", "upgrade": "websocket", "sec-websocket-version": 13}
    headers |= {"sec-websocket-key": "A" * 22 + "==", "sec-websocket-extensions": "permessage-deflate"}
    with start_request(server, "GET", f"{Session(server, **PLAIN).path}/stream", headers) as connection:
        response = connection.recv(4096)
    assert response.startswith(b"HTTP/1.1 101") and b"deflate" not in response


def test_large_messages_on_many_sockets_take_turns_in_memory():
    rows = bytes(4 * MIB)
    body = encode({"columns": {"phi": rows, "reward": bytes(8 * 2048), "phi_next": rows}, "count": 2048}, True)
    with Server("memory", "--max-memory", "64MiB") as server:
        session, process = Session(server, **PLAIN | {"features": 256}), psutil.Process(server.process.pid)

        def send(_):
            with session.connect() as connection:
                send_frame(connection, body, True)
                return read_frame(connection, True)["applied"], process.memory_info().rss

        _, before = send(0)
        with ThreadPoolExecutor(40) as pool:
            applied, sizes = zip(*pool.map(send, range(40)), strict=True)
    assert applied == (2048,) * 40 and max(sizes) - before < 160 * MIB  # together they are 320 MiB


def test_a_bare_reading_is_pointed_to_observe(server, name):
    server.http.put(f"/v1/sessions/{name}", json={"signals": ["temp"], "horizons": [1]}).raise_for_status()
    refusal = server.http.post(f"/v1/sessions/{name}/transitions", json={"temp": 21.5}).json()
    assert (refusal["code"], refusal["field"]) == ("unknown_field", "temp")
    assert 'goes under "observe"' in refusal["detail"]
