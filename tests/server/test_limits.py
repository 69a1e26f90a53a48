"""Each limit has a quick refusal that names it, and the server goes on."""

import resource
import sys
from functools import partial

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.server.common import (
    MSGPACK,
    PLAIN,
    STEP,
    Session,
    assert_refused,
    bare_websocket,
    connect,
    content_of,
    encode,
    metrics,
    read_frame,
    response_of,
    send_frame,
    send_until_blocked,
    start_request,
    wait_until,
)
from tests.servers import Server

MIB = 2**20
WIDE = PLAIN | {"features": 100_000}


def padded(size):
    return encode(STEP).ljust(size)


def test_json_and_messagepack_each_have_their_limit(small):
    session = Session(small, **PLAIN)
    assert session.learn(padded(2**16))["steps"] == 1
    for method, route in (("POST", "transitions"), ("POST", "predict"), ("PUT", ""), ("PATCH", "")):
        assert_refused(session.call(method, route, padded(2**16 + 1)), 413, "too_large", hint="--max-json-message")
    chunked = small.http.post(f"{session.path}/transitions", content=iter([padded(2**15)] * 3))
    assert_refused(chunked, 413, "too_large")
    assert session.learn([STEP] * 5000, binary=True)["steps"] == 5001
    assert_refused(session.call("POST", "transitions", [STEP] * 10_000, True), 413, hint="--max-message")
    assert session.get()["steps"] == 5001


@pytest.mark.parametrize(("headers", "limit"), [({}, 16), (MSGPACK, 64)])
def test_a_body_over_the_default_limit_is_refused_before_it_is_sent(server, headers, limit):
    path, headers = f"{Session(server, **PLAIN).path}/transitions", headers | {"content-length": limit * MIB + 1}
    with start_request(server, "POST", path, headers) as connection:
        status, body = response_of(connection)
    assert status == 413 and b"%d MiB" % limit in body


@pytest.mark.parametrize(
    ("message", "binary"), [(padded(2**16 + 1), False), ([STEP] * 10_000, True)], ids=["text", "binary"]
)
def test_a_frame_over_the_limit_closes_the_socket_with_1009(small, message, binary):
    session = Session(small, **PLAIN)
    with session.connect() as connection:
        send_frame(connection, padded(2**16))
        assert read_frame(connection)["steps"] == 1
        with pytest.raises(ConnectionClosed) as closed:
            send_frame(connection, message, binary)
            send_frame(connection, STEP)
            read_frame(connection)
    assert closed.value.rcvd.code == 1009 and session.get()["steps"] == 1


def test_the_number_of_features_is_limited(server, small):
    for where, most, most_for_a_matrix in ((server, 2**24, 4096), (small, 100_000, 64)):
        for settings, option in (
            (PLAIN | {"features": most + 1}, "--max-features"),
            (PLAIN | {"features": 10**30}, "--max-features"),
            ({"algorithm": "ntd", "features": most_for_a_matrix + 1, "gamma": 0.9}, "--max-matrix-features"),
        ):
            assert_refused(Session(where).call("PUT", body=settings), 422, field="features", hint=option)
    Session(small, **WIDE)
    Session(small, algorithm="ntd", features=64, gamma=0.9)


def fill(server, settings):
    sessions = []
    while (response := (session := Session(server)).call("PUT", body=settings)).is_success:
        sessions.append(session)
        assert len(sessions) < 50
    assert_refused(response, 507, "out_of_memory", hint="--max-memory")
    assert_refused(session.call("GET"), 404)
    return sessions


def test_sessions_share_the_memory_and_deleting_gives_it_back(small):
    first, *others = fill(small, WIDE)
    snapshot, copy = first.snapshot(), Session(small)
    assert_refused(copy.call("PUT", "snapshot", snapshot), 507, "out_of_memory")
    first.ok("PUT", "snapshot", snapshot, replace=True)
    first.call("DELETE")
    copy.ok("PUT", "snapshot", snapshot)
    for session in (copy, *others):
        session.call("DELETE")
    assert metrics(small)["tdserve_memory_bytes"] == 0


def test_traces_count_towards_the_memory(small):
    session = Session(small, **WIDE, trace_decay=0.9)
    step = {"phi": [1] * 100_000, "reward": 0, "phi_next": {"indices": []}}
    answers = session.send([step | {"stream": f"s{n}"} for n in range(30)], "socket msgpack")
    assert_refused(answers[-1], 507, "out_of_memory", hint="--max-memory")
    learned = sum("applied" in answer for answer in answers)
    assert 0 < learned == session.get()["steps"]
    assert session.learn(step | {"stream": "s0"}, binary=True)["steps"] == learned + 1


def test_a_client_that_sends_without_reading_is_slowed_and_loses_nothing(small):
    session = Session(small, **PLAIN)
    with bare_websocket(session) as connection:
        sent = send_until_blocked(connection, STEP)
        assert sent, "the server kept reading"
        assert session.get()["steps"] < sent
        replies = 0
        while replies < sent:
            replies += (connection.recv(MIB) or pytest.fail("the socket was closed")).count(b"\x81")
    assert replies == sent == session.get()["steps"]


def test_clients_that_vanish_half_way_leave_nothing_behind(small):
    session = Session(small, **PLAIN)
    start_request(small, "POST", f"{session.path}/transitions", {"content-length": 999}, encode(STEP)).close()
    start_request(small, "PUT", f"{session.path}/snapshot?replace=true", {"content-length": 999}, b"PK").close()
    with bare_websocket(session) as connection:
        connection.sendall(b"\x81\xfe\x10\x00half")
    wait_until(lambda: metrics(small)["tdserve_sockets"] == 0)
    assert session.learn(STEP)["steps"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory that is enforced")
def test_under_a_cap_on_memory_the_defaults_refuse_and_the_server_lives(tmp_path):
    cap = 2 * 2**30
    with Server(
        tmp_path / "capped.db", preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap))
    ) as server:
        assert metrics(server)["tdserve_memory_limit_bytes"] <= cap / 2
        session = Session(server, **PLAIN)
        for wide in fill(server, PLAIN | {"features": 2**22}):
            wide.learn({"phi": {"indices": [2**22 - 1]}, "reward": 1, "terminated": True})
        rows = np.full((MIB, 3), 0.1).tobytes()
        columns = {"phi": rows, "reward": rows[: 8 * MIB], "phi_next": rows}
        assert session.learn({"columns": columns}, binary=True)["steps"] == MIB
        swelling = 64 * MIB - 100  # zeros, each of which is one byte until decoded
        message = b"\x81\xa3phi\xdd" + swelling.to_bytes(4) + bytes(swelling)
        assert session.send([message], "post msgpack")[0]["status"] in (413, 422, 507)
        assert session.learn(STEP)["steps"] == MIB + 1
        assert "Traceback" not in server.log()


def test_lists_that_would_swell_past_the_memory_are_refused_and_raw_columns_are_not():
    rows = 20_000
    with Server("memory", "--max-memory", "4MiB", "--max-json-message", "64KiB") as server:
        session = f"/v1/sessions/{Session(server, algorithm='td', features=10, gamma=0.9).name}/transitions"

        def post(phi, reward):
            columns = {"phi": phi, "reward": reward, "phi_next": phi}
            return server.http.post(session, content=encode({"columns": columns}, True), headers=MSGPACK)

        refused = post([[0] * 10] * rows, [0] * rows)
        assert (refused.status_code, "raw columns" in content_of(refused)["detail"]) == (413, True)
        assert content_of(post(bytes(80 * rows), bytes(8 * rows)))["steps"] == rows
        assert content_of(post([[0.5] * 10] * 2000, [0.5] * 2000))["steps"] == rows + 2000


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"features": 300_000, "theta0": ["1"] * 300_000}, "theta0[0]"),
        ({"features": [1.5] * 300_000}, "features"),
        ({"features": 2, "algorithm": "td", "alpha": dict.fromkeys(map(str, range(300_000)), 1)}, "alpha.0"),
        ({"features": 10**400, "algorithm": "ntd"}, "features"),
    ],
)
def test_settings_with_very_many_faults_cost_no_more_than_one(on_sqlite, name, settings, field):
    refusal = on_sqlite.http.put(f"/v1/sessions/{name}", json={"gamma": 0.9, **settings}).json()
    assert (refusal["status"], refusal["field"][: len(field)]) == (422, field)


def test_long_settings_count_against_the_memory(small):
    centers = [[n / 4000] * 2 for n in range(3000)]
    before = metrics(small)["tdserve_memory_bytes"]
    Session(
        small, algorithm="td", gamma=0.9, encoder=[{"type": "rbf", "low": [0, 0], "high": [1, 1], "centers": centers}]
    )
    listed = metrics(small)["tdserve_memory_bytes"] - before
    Session(small, algorithm="td", gamma=0.9, features=3000)
    assert listed - (metrics(small)["tdserve_memory_bytes"] - before - listed) > 32 * 6000


def test_many_messages_on_a_long_trace_do_not_each_store_it(tmp_path):
    with Server(tmp_path / "tdserve.db") as server:
        session = Session(server, algorithm="td", features=2000, gamma=1, alpha=1e-9, trace_decay=1)
        server.http.post(
            f"/v1/sessions/{session.name}/transitions", json={"phi": [1] * 2000, "reward": 0, "phi_next": [0] * 2000}
        )
        row = {"indices": list(range(20))}
        with connect(server.socket_url(session.name)) as connection:
            for _ in range(1000):
                send_frame(connection, {"columns": {"phi": row, "reward": [1], "phi_next": row}})
            assert [read_frame(connection)["applied"] for _ in range(1000)] == [1] * 1000
        server.stop()
    assert (tmp_path / "tdserve.db").stat().st_size < 4 * MIB


def test_several_rows_in_one_flat_list_are_refused(small):
    session = Session(small, algorithm="td", features=2, gamma=0.9)
    columns = {"phi": [1, 2, 3, 4], "reward": [0, 0], "terminated": [1, 1]}
    path = f"/v1/sessions/{session.name}"
    assert small.http.post(f"{path}/transitions", json={"columns": columns}).json()["field"] == "columns.phi"
    assert small.http.post(f"{path}/predict", json={"columns": {"phi": [1, 2, 3, 4]}}).json()["field"] == "columns.phi"
