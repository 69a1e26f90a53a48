"""Every way of writing the same transitions gives the same reply and the same state."""

import pytest

from tests.server.common import PLAIN, STEP, TRACED, WAYS, Session, assert_close, encode, raw, read_frame, send_frame

START = TRACED | {"theta0": [0.5, -1, 0.25]}
ENDING = {"phi": [1, 0, 2], "reward": 1, "terminated": True}
SEVERAL = [
    STEP | {"rho": 2, "gamma": 0.5},
    {"phi": [0, 1, 0], "reward": -1, "phi_next": [3, 0, 0], "truncated": True},
    {"phi": [0, 0, 0], "reward": 2, "terminated": True},
    STEP,
]
COLUMNS = {
    "phi": [[1, 0, 2], [0, 1, 0], [0, 0, 0], [1, 0, 2]],
    "reward": [1, -1, 2, 1],
    "phi_next": [[0, 1, 0], [3, 0, 0], [9, 9, 9], [0, 1, 0]],
    "rho": [2, 1, 1, 1],
    "gamma": [0.5, 0.9, 0.9, 0.9],
    "terminated": [False, False, True, False],
    "truncated": [False, True, False, False],
}
CSR = {"indptr": [0, 2, 3, 3, 5], "indices": [0, 2, 1, 0, 2], "values": [1, 2, 1, 1, 2]}
RAW_CSR = {part: raw(numbers, "<f8" if part == "values" else "<i4") for part, numbers in CSR.items()}
RAW_COLUMNS = {field: raw(values, "u1" if field.endswith("ated") else "<f8") for field, values in COLUMNS.items()}
TYPED_COLUMNS = {
    field: {"dtype": dtype, "data": raw(COLUMNS[field], dtype)}
    for field, dtype in (("phi", "float32"), ("phi_next", "int32"), ("reward", "int64"), ("terminated", "float64"))
}


def columns(**changes):
    return {"columns": COLUMNS | changes}


# Each is the plain form and another.
SPELLINGS = {
    "defaults written out": (STEP, STEP | {"rho": 1, "terminated": False, "truncated": False, "gamma": 0.9}),
    "the default stream named": (STEP, STEP | {"stream": "default", "seq": 0}),
    "a list of one": (STEP, [STEP]),
    "transitions of one": (STEP, {"transitions": [STEP]}),
    "a lone object for transitions": (STEP, {"transitions": STEP}),
    "every scalar boxed": (
        STEP | {"rho": 2, "gamma": 0.5, "truncated": True},
        STEP | {"reward": [1], "rho": [2], "gamma": [0.5], "terminated": [False], "truncated": [True]},
    ),
    "stream and seq boxed": (STEP, STEP | {"stream": ["default"], "seq": [0.0]}),
    "k x 1 rows": (STEP, STEP | {"phi": [[1], [0], [2]], "phi_next": [[0], [1], [0]]}),
    "1 x k rows": (STEP, STEP | {"phi": [[1, 0, 2]], "phi_next": [[0, 1, 0]]}),
    "flags as numbers": (ENDING, ENDING | {"terminated": 1, "truncated": 0.0}),
    "a boxed 0 for a flag": (STEP, STEP | {"terminated": [0]}),
    "an empty phi_next at the end": (ENDING, ENDING | {"phi_next": []}),
    "an ignored phi_next": (ENDING, ENDING | {"phi_next": [5, 5, 5]}),
    "terminated and truncated": (ENDING, ENDING | {"truncated": True}),
    "sparse beside dense": (STEP, STEP | {"phi": {"indices": [0, 2], "values": [1, 2]}}),
    "values left out": (STEP, STEP | {"phi_next": {"indices": [1]}}),
    "indices in any order": (STEP, STEP | {"phi": {"indices": [2, 1, 0], "values": [2, 0, 1]}}),
    "repeats add up": (STEP, STEP | {"phi": {"indices": [2, 0, 2]}}),
    "repeats cancel": (STEP, STEP | {"phi_next": {"indices": [0, 1, 0], "values": [4, 1, -4]}}),
    "an index with a decimal point": (STEP, STEP | {"phi": {"indices": [0.0, 2.0], "values": [1, 2]}}),
    "a bare index and value": (STEP, STEP | {"phi_next": {"indices": 1, "values": 1}}),
    "indices as k x 1": (STEP, STEP | {"phi": {"indices": [[0], [2]], "values": [[1], [2]]}}),
    "an empty sparse row": (STEP | {"phi_next": [0, 0, 0]}, STEP | {"phi_next": {"indices": [], "values": []}}),
    "columns of one": (STEP, {"columns": {field: [value] for field, value in STEP.items()}}),
    "the only row flat, and a bare reward": (STEP, {"columns": STEP}),
    "the only row as k x 1": (STEP, {"columns": STEP | {"phi": [[1], [0], [2]]}}),
    "the only row sparse": (STEP, {"columns": STEP | {"phi_next": {"indices": [1]}}}),
    "columns without phi_next": (ENDING, {"columns": ENDING}),
    "columns with an empty phi_next": (ENDING, {"columns": ENDING | {"phi_next": []}}),
    "transitions": (SEVERAL, {"transitions": SEVERAL}),
    "columns": (SEVERAL, columns()),
    "columns with a count": (SEVERAL, columns() | {"count": 4}),
    "shifted rows": (
        [STEP, {"phi": [0, 1, 0], "reward": 2, "phi_next": [3, 0, 0]}],
        {"columns": {"phi": [[1, 0, 2], [0, 1, 0], [3, 0, 0]], "reward": [1, 2], "phi_next": "shifted"}},
    ),
    "flag columns as numbers": (SEVERAL, columns(terminated=[0, 0, 1, 0], truncated=[0.0, 1.0, 0.0, 0.0])),
    "columns as n x 1 and 1 x n": (SEVERAL, columns(reward=[[1], [-1], [2], [1]], terminated=[[0, 0, 1, 0]])),
    "an empty row at an end": (SEVERAL, columns(phi_next=[[0, 1, 0], [3, 0, 0], [], [0, 1, 0]])),
    "rows of every kind": (SEVERAL, columns(phi=[{"indices": [2, 0, 2]}, [[0], [1], [0]], {"indices": []}, [1, 0, 2]])),
    "CSR beside dense": (SEVERAL, columns(phi=CSR)),
    "CSR with repeats and no values": (
        SEVERAL,
        columns(phi={"indptr": [0, 3, 4, 4, 7], "indices": [2, 0, 2, 1, 2, 2, 0]}),
    ),
}
RAW_SPELLINGS = {
    "a raw row": (STEP, STEP | {"phi": raw([1, 0, 2])}),
    "a typed row": (STEP, STEP | {"phi": {"dtype": "uint8", "data": raw([1, 0, 2], "u1")}}),
    "typed columns with a count": (SEVERAL, {"columns": RAW_COLUMNS | TYPED_COLUMNS, "count": 4}),
    "raw columns": (SEVERAL, {"columns": RAW_COLUMNS}),
    "some columns raw": (SEVERAL, columns(phi=RAW_COLUMNS["phi"], truncated=RAW_COLUMNS["truncated"])),
    "raw CSR": (SEVERAL, {"columns": RAW_COLUMNS | {"phi": RAW_CSR}}),
    "CSR partly raw": (SEVERAL, columns(phi=CSR | {"indices": RAW_CSR["indices"]})),
}


def outcome(session, message, way="post json"):
    """The transitions before and after show whether the trace was carried over or ended."""
    session.call("POST", "reset")
    return {"replies": session.send([STEP, message, STEP], way), "state": session.get("state")}


@pytest.mark.parametrize("spelling", [*SPELLINGS, *RAW_SPELLINGS])
def test_spelling(server, spelling):
    plain, other = (SPELLINGS | RAW_SPELLINGS)[spelling]
    expected = outcome(Session(server, **START), plain)
    assert expected["state"]["steps"] > 2
    for way in ("post json", "socket msgpack") if spelling in SPELLINGS else ("post msgpack", "socket msgpack"):
        assert_close(outcome(Session(server, **START), other, way), expected, where=way)


@pytest.mark.parametrize("way", ["post json", "socket json"])
def test_a_byte_order_mark(server, way):
    session = Session(server, **START)
    assert outcome(session, b"\xef\xbb\xbf" + encode(STEP), way) == outcome(session, STEP, way)


def test_rows_by_name(server):
    session = Session(server, **START | {"features": ["a", "b", "c"]})
    by_name = {"phi": {"c": 2, "a": 1}, "reward": 1, "phi_next": {"b": 1}}
    assert_close(outcome(session, by_name), outcome(session, STEP))
    assert session.call("POST", "transitions", by_name | {"phi": {"d": 1}}).json()["field"] == "phi.d"


def test_with_one_feature_rows_may_be_bare_numbers(server):
    session = Session(server, **PLAIN | {"features": 1})
    states = []
    for message in (
        [{"phi": [1], "reward": 1, "phi_next": [2]}, {"phi": [2], "reward": 3, "phi_next": [1]}],
        [{"phi": 1, "reward": 1, "phi_next": 2}, {"phi": [[2]], "reward": 3, "phi_next": 1}],
        {"columns": {"phi": [[1], [2]], "reward": [1, 3], "phi_next": [[2], [1]]}},
        {"columns": {"phi": [1, 2], "reward": [1, 3], "phi_next": [2, 1]}},
    ):
        session.call("POST", "reset")
        session.learn(message)
        states.append(session.get("state"))
    assert states == [states[0]] * 4 and states[0]["steps"] == 2


@pytest.mark.parametrize(
    "content_type", ["text/plain", "application/x-www-form-urlencoded", "application/octet-stream"]
)
def test_a_body_is_json_whatever_its_content_type_says(server, content_type):
    session, headers = Session(server), {"content-type": content_type}
    for method, route, body in (
        ("PUT", "", PLAIN),
        ("POST", "/transitions", STEP),
        ("POST", "/predict", {"phi": [1] * 3}),
    ):
        response = server.http.request(method, session.path + route, content=encode(body), headers=headers)
        assert response.is_success and response.headers["content-type"] == "application/json"


def test_a_body_may_come_in_chunks_and_a_message_in_fragments(server):
    session, text = Session(server, **PLAIN), encode(STEP)
    assert server.http.post(f"{session.path}/transitions", content=iter([text[:9], text[9:]])).json()["steps"] == 1
    with session.connect() as connection:
        connection.send([text[:9].decode(), text[9:].decode()])
        assert read_frame(connection)["steps"] == 2


def test_on_one_socket_each_reply_has_the_form_of_its_message(server):
    forms = [False, True, True, False, True]
    with Session(server, **PLAIN).connect() as connection:
        for binary in forms:
            send_frame(connection, STEP, binary)
        assert [read_frame(connection, binary)["steps"] for binary in forms] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("way", WAYS)
def test_the_reply_is_about_the_last_transition_before_its_update(server, way):
    session = Session(server, **PLAIN, theta0=[1, 2, 3])
    idle = {"phi": [0, 0, 0], "reward": 5, "terminated": True}
    replies = session.send([[idle, STEP | {"rho": 2}], [], {"columns": {"phi": [], "reward": [], "phi_next": []}}], way)
    assert_close(replies[0], {"applied": 2, "steps": 2, "value": 7.0, "td_error": 1 + 0.9 * 2 - 7})
    assert replies[1:] == [{"applied": 0, "steps": 2}] * 2


@pytest.mark.parametrize(
    ("ending", "td_error", "traced"),
    [
        ({}, 2.8, True),
        ({"gamma": 0.5}, 2.0, True),
        ({"truncated": True}, 2.8, False),
        ({"terminated": True}, 1.0, False),
    ],
)
def test_endings_decide_whether_phi_next_counts_and_the_trace_goes_on(server, ending, td_error, traced):
    session = Session(server, **PLAIN, trace_decay=1, theta0=[0, 2, 0])
    first = session.learn({"phi": [1, 0, 0], "reward": 1, "phi_next": [0, 1, 0], **ending})
    session.learn({"phi": [0, 0, 1], "reward": 1, "terminated": True})
    assert_close(first["td_error"], td_error)
    assert_close(session.get("state")["theta"][0], 0.1 * (td_error + traced * ending.get("gamma", 0.9)))
    assert session.get()["episodes"] == 2 - traced
