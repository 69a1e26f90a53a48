"""A call that waited in a frozen node, and was made again on another, does not take effect at the thaw."""

import signal

import pytest

from tests.cluster.work import AUTHORIZATION
from tests.server.common import PLAIN, STEP, Session, encode, start_request, wait_until

CALLS = {
    "create": ("PUT", "", PLAIN),
    "change": ("PATCH", "", {"alpha": 0.5}),
    "reset": ("POST", "reset", None),
    "delete": ("DELETE", "", None),
    "import": ("PUT", "snapshot?replace=true", "snapshot"),
    "learn": ("POST", "transitions", STEP | {"seq": 0, "stream": "late"}),
}


@pytest.mark.parametrize(
    ("call", "keyed"), [(call, keyed) for call in CALLS for keyed in (False, True) if (call, keyed) != ("learn", True)]
)
def test_a_late_copy_changes_nothing(nodes, name, call, keyed):
    """Without a key its connection has closed. With one it stays open, as behind a proxy that passes no close on."""
    frozen, other = nodes
    there, here = Session(frozen, name, **PLAIN), Session(other, name)
    method, route, body = CALLS[call]
    body = there.snapshot() if body == "snapshot" else b"" if body is None else encode(body)
    path, headers = f"{here.path}/{route}".rstrip("/"), AUTHORIZATION | ({"idempotency-key": "once"} if keyed else {})
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        late = start_request(frozen, method, path, headers | {"content-length": len(body)}, body)
        status = other.http.request(method, path, content=body, headers=headers).raise_for_status().status_code
        here.call("DELETE")
        if call != "create":
            here.ok("PUT", body=PLAIN)
            here.learn([STEP] * 3)
        before = here.call("GET").json()
        if not keyed:
            late.close()
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    with late:
        if keyed:
            assert int(late.recv(12)[9:]) == (404 if call == "create" else status)
    for _ in range(2):  # these wait behind the late copy
        assert there.call("GET").json() == before


def test_other_nodes_list_a_session_with_many_predictions_as_it_is(nodes, name):
    session = Session(nodes[0], name, **PLAIN, predictions=[{"name": f"p{n}"} for n in range(40)])
    session.learn([STEP] * 5)

    def listed():
        return nodes[1].http.get("/v1/sessions", params={"after": name[:-1], "limit": 1}).json()["sessions"][0]

    assert listed()["steps"] == 5
    wait_until(lambda: listed()["predictions"][0]["status"] == "learning")
    assert listed() == session.get()
