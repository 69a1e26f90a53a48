"""Who is let in: the token, Host names and Origins."""

import json

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from tests.server.common import PLAIN, STEP, Session, assert_refused, encode, read_frame, refused_start, send_frame
from tests.servers import Server

TOKEN = "open-sesame"
BEARER = {"authorization": f"Bearer {TOKEN}"}
LISTED, FOREIGN = "https://lab.test", "https://other.test"


@pytest.fixture(scope="module")
def guarded():
    """A session on a server with a token. Only its own requests carry the token."""
    with Server("memory", env={"TDSERVE_TOKEN": TOKEN, "TDSERVE_ALLOW_ORIGIN": LISTED}) as server:
        server.http.headers.update(BEARER)
        yield Session(server, **PLAIN)
        assert TOKEN not in server.log() and "Traceback" not in server.log()


@pytest.fixture(scope="module")
def stranger(guarded):
    with httpx.Client(base_url=guarded.server.url) as client:
        yield client


def handshake(session, **options):
    try:
        with session.connect(**options) as connection:
            send_frame(connection, [])
            assert read_frame(connection)["applied"] == 0
            return 101
    except InvalidStatus as refusal:
        status = refusal.response.status_code
        assert_refused(json.loads(refusal.response.body), status)
        return status


def test_every_route_with_data_needs_the_token(guarded, stranger):
    before = guarded.everything()
    for template, operations in stranger.get("/openapi.json").json()["paths"].items():
        for method in operations if template != "/healthz" else ():
            response = stranger.request(method, template.format(name=guarded.name), json=STEP)
            assert_refused(response, 401, "unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"
    assert stranger.get("/static/%2e%2e/v1/sessions").status_code in (401, 404)
    assert guarded.everything() == before


@pytest.mark.parametrize("path", ["/healthz", "/", "/static/main.js", "/docs", "/openapi.json"])
def test_health_and_static_pages_need_none(stranger, path):
    assert stranger.get(path).status_code == 200


@pytest.mark.parametrize(
    "header", [b"Bearer", b"Bearer open", b"Bearer open-sesame!", b"Basic open-sesame", b"Bearer \xff"]
)
def test_a_wrong_token_is_refused(guarded, stranger, header):
    assert_refused(stranger.get(guarded.path, headers={b"authorization": header}), 401)


def test_a_socket_takes_the_token_as_a_header_or_a_subprotocol(guarded):
    assert handshake(guarded, additional_headers=BEARER) == 101
    with guarded.connect(subprotocols=["bearer", TOKEN]) as connection:
        assert connection.subprotocol == "bearer"
    for offered in (None, ["bearer"], ["bearer", "wrong"], [TOKEN]):
        assert handshake(guarded, subprotocols=offered) == 401
    assert handshake(Session(guarded.server)) == 401  # nor does a stranger learn which sessions exist


def test_with_a_token_any_host_name_will_do_but_no_foreign_origin(guarded):
    http = guarded.server.http
    assert http.get(guarded.path, headers={"host": "learner.test"}).status_code == 200
    assert_refused(http.get(guarded.path, headers={"origin": FOREIGN}), 403)
    assert handshake(guarded, additional_headers=BEARER, origin=FOREIGN) == 403


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000", "learner.test:8000"])
def test_without_a_token_loopback_and_listed_host_names_are_answered(small, host):
    assert small.http.get("/v1/sessions", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("host", ["other.test", "localhost.other.test", "127.0.0.1.other.test", "a.learner.test"])
def test_other_host_names_are_refused(small, host):
    session = Session(small, **PLAIN)
    headers = {"host": host, "origin": f"http://{host}"}
    assert_refused(small.http.post(f"{session.path}/transitions", json=STEP, headers=headers), 403, hint="--allow-host")
    assert_refused(small.http.get(session.path, headers={"host": host}), 403, "forbidden")
    assert session.get()["steps"] == 0


@pytest.mark.parametrize("origin", [FOREIGN, "null", "http://127.0.0.1:1", "http://lab.test", f"{LISTED}.other.test"])
def test_a_foreign_origin_is_refused(small, origin):
    session, headers = Session(small, **PLAIN), {"origin": origin, "content-type": "text/plain"}
    for method, route in (("POST", "/transitions"), ("GET", "/weights"), ("DELETE", ""), ("OPTIONS", "")):
        response = small.http.request(method, session.path + route, content=encode(STEP), headers=headers)
        assert_refused(response, 403, "forbidden", hint="--allow-origin")
        assert "access-control-allow-origin" not in response.headers
    assert handshake(session, origin=origin) == 403
    assert session.get()["steps"] == 0


def test_the_servers_own_origin_and_a_listed_one_are_let_in(small):
    session = Session(small, **PLAIN)
    for origin in (small.url, LISTED):
        assert small.http.post(f"{session.path}/transitions", json=STEP, headers={"origin": origin}).status_code == 200
        assert handshake(session, origin=origin) == 101


def test_a_page_of_a_listed_origin_can_read_replies_and_refusals(guarded, stranger):
    path, page = f"{guarded.path}/transitions", {"origin": LISTED}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = stranger.options(path, headers=page | asking)
    assert "authorization" in preflight.headers["access-control-allow-headers"].lower()
    for response, status in (
        (preflight, 200),
        (stranger.post(path, json=[], headers=page | BEARER), 200),
        (stranger.post(path, json={}, headers=page | BEARER), 422),
        (stranger.post(path, json=[], headers=page), 401),
    ):
        assert response.status_code == status
        assert response.headers.get("access-control-allow-origin") in (LISTED, "*"), status


def test_without_a_token_it_refuses_to_listen_beyond_loopback(tmp_path):
    line = refused_start("--host", "0.0.0.0", "--store", tmp_path / "tdserve.db", env={"TDSERVE_TOKEN": ""})
    assert "TDSERVE_TOKEN" in line and "--no-auth" in line
    assert not list(tmp_path.iterdir())
