"""HTTP as other clients speak it, peers that stall, and too many of them."""

import gzip
import re
import socket
import subprocess
from contextlib import ExitStack
from urllib.parse import urljoin

import pytest

from tests.server.common import (
    PLAIN,
    STEP,
    Session,
    assert_refused,
    content_of,
    encode,
    response_of,
    start_request,
    wait_until,
)
from tests.servers import TDSERVE, clean_environment, free_port

OFFER = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQCAAAAAAIAAAAA"}


def test_an_offer_of_http2_is_passed_over(server):
    session = Session(server)
    path = f"{session.path}/transitions"
    assert server.http.put(session.path, json=PLAIN, headers=OFFER).status_code == 201
    long = encode([STEP] * 10_000)
    for steps, body in ((1, encode(STEP)), (10_001, long), (20_001, iter([long[:99], long[99:]]))):
        assert server.http.post(path, content=body, headers=OFFER).json()["steps"] == steps
    with start_request(server, "POST", path, OFFER | {"content-length": len(encode(STEP))}, encode(STEP)) as at_once:
        assert response_of(at_once)[0] == 200
    assert server.http.get(session.path, headers=OFFER).json()["steps"] == 20_002


@pytest.mark.parametrize("kind", ["application/vnd.msgpack", "Application/X-MsgPack; charset=binary"])
def test_messagepack_has_three_media_types(server, kind):
    session, headers = Session(server), {"content-type": kind}
    assert content_of(server.http.put(session.path, content=encode(PLAIN, True), headers=headers))["steps"] == 0
    reply = server.http.post(f"{session.path}/transitions", content=encode(STEP, True), headers=headers)
    assert content_of(reply)["steps"] == 1


def test_a_compressed_body_is_named(server):
    session, body = Session(server, **PLAIN), gzip.compress(encode(STEP))
    for method, route in (("POST", "/transitions"), ("POST", "/predict"), ("PATCH", ""), ("PUT", "/snapshot")):
        refusal = server.http.request(method, session.path + route, content=body, headers={"content-encoding": "gzip"})
        assert_refused(refusal, 415, "unsupported_encoding", hint="compressed")


def test_a_request_that_stalls_anywhere_gets_408_and_an_idle_connection_stays(impatient):
    session = Session(impatient, **PLAIN)
    path, length = f"{session.path}/transitions", {"content-length": 100}
    with ExitStack() as opened:
        idle = opened.enter_context(start_request(impatient, "GET", "/healthz", {}))
        assert response_of(idle)[0] == 200
        silent, in_headers = (socket.create_connection(("127.0.0.1", impatient.port), 30) for _ in range(2))
        in_headers.sendall(b"POST /v1/sessions HTTP/1.1\r\nHo")
        for stalled in (
            silent,
            in_headers,
            start_request(impatient, "POST", path, length),
            start_request(impatient, "POST", path, length, b"{"),
            start_request(impatient, "POST", path, {"transfer-encoding": "chunked"}, b"1\r\n{\r\n"),
            start_request(impatient, "PUT", f"{session.path}/snapshot", length),
        ):
            status, body = response_of(opened.enter_context(stalled))
            assert status == 408 and b"timeout" in body and not stalled.recv(1)
        idle.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert response_of(idle)[0] == 200


def test_the_limit_on_open_files_is_raised_and_connections_past_it_are_told_and_logged(impatient):
    with ExitStack() as opened:
        statuses = []
        while 503 not in statuses:
            statuses.append(response_of(opened.enter_context(start_request(impatient, "GET", "/healthz", {})))[0])
        assert 200 < statuses.count(200) < 300  # it started with a soft limit of 100
        assert "turning connections away" in impatient.log()
    wait_until(lambda: impatient.http.get("/healthz").is_success)


def test_of_two_servers_that_bind_one_port_the_loser_names_it():
    port = free_port()
    command = [*TDSERVE, "serve", "--port", str(port), "--store", "memory"]
    with subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE, text=True) as loser:
        try:
            assert "kernels" in loser.stderr.readline()  # it has bound the port, and does not listen yet
            with socket.create_server(("127.0.0.1", port)):
                assert f"cannot listen on 127.0.0.1:{port}" in loser.communicate(timeout=180)[1]
        finally:
            loser.kill()


def test_the_docs_page_needs_nothing_outside_its_own_prefix(server):
    page = "http://proxy.test/prefix/docs"
    addresses = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", server.http.get("/docs").text)
    addresses.append(server.http.get("/openapi.json").json()["servers"][0]["url"])
    assert len(addresses) == 5
    for address in addresses:
        inside = urljoin(page, address).removeprefix("http://proxy.test/prefix")
        assert inside.startswith("/") and server.http.get(inside).is_success
