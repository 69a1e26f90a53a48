"""Sessions driven by bare HTTP and WebSocket, so that no client library stands between a test and the server."""

import http.client
import shutil
import socket
import struct
import subprocess
import time
import uuid
from contextlib import suppress

import httpx
import msgspec
import numpy as np
import websockets.sync.client

from tests.servers import TDSERVE, clean_environment, free_port

MSGPACK = {"content-type": "application/msgpack"}
WAYS = ("post json", "post msgpack", "socket json", "socket msgpack")

PLAIN = {"algorithm": "td", "features": 3, "gamma": 0.9, "alpha": 0.1}
TRACED = {"algorithm": "tdc", "features": 3, "gamma": 0.9, "alpha": 0.05, "beta": 0.1, "trace_decay": 0.7}
TILED = {"algorithm": "td", "gamma": 0.9, "trace_decay": 0.5, "encoder": [{"type": "tiles", "low": [-1], "high": [1]}]}
STEP = {"phi": [1, 0, 2], "reward": 1, "phi_next": [0, 1, 0]}


def encode(message, binary=False):
    if isinstance(message, bytes):
        return message
    return (msgspec.msgpack if binary else msgspec.json).encode(message)


def content_of(response):
    binary = response.headers["content-type"] == MSGPACK["content-type"]
    return (msgspec.msgpack if binary else msgspec.json).decode(response.content)


def raw(values, dtype="<f8"):
    return np.asarray(values, dtype).tobytes()


def connect(url, **options):
    return websockets.sync.client.connect(url, proxy=None, close_timeout=1, ping_interval=None, **options)


def send_frame(connection, message, binary=False):
    connection.send(encode(message, binary), text=not binary)


def read_frame(connection, binary=False):
    frame = connection.recv(timeout=60)
    assert isinstance(frame, bytes) == binary, "a reply comes in the form of its message"
    return (msgspec.msgpack if binary else msgspec.json).decode(frame)


class Session:
    """A name on a server. Given settings, it is created."""

    def __init__(self, server, name=None, **settings):
        self.server, self.name = server, name or f"test-{uuid.uuid4().hex[:12]}"
        self.path = f"/v1/sessions/{self.name}"
        if settings:
            response = self.call("PUT", body=settings)
            assert response.status_code == 201, response.text

    def call(self, method, route="", body=None, binary=False, **query):
        content = None if body is None else encode(body, binary)
        path, headers = f"{self.path}/{route}".rstrip("/"), MSGPACK if binary else None
        return self.server.http.request(method, path, content=content, params=query, headers=headers)

    def ok(self, *arguments, **keywords):
        response = self.call(*arguments, **keywords)
        assert response.is_success, response.text
        return content_of(response)

    def get(self, route="", **query):
        return self.ok("GET", route, **query)

    def learn(self, message, binary=False):
        return self.ok("POST", "transitions", message, binary)

    def send(self, messages, way="post json"):
        """The reply or the error for each message. On a socket they are all sent ahead."""
        binary = way.endswith("msgpack")
        if way.startswith("post"):
            return [answer_of(self.call("POST", "transitions", message, binary)) for message in messages]
        with self.connect(max_queue=None) as connection:
            for message in messages:
                send_frame(connection, message, binary)
            return [read_frame(connection, binary) for _ in messages]

    def connect(self, **options):
        return connect(self.server.socket_url(self.name), **options)

    def snapshot(self):
        return self.call("GET", "snapshot").raise_for_status().content

    def everything(self):
        """All that can be read of it."""
        return {route: self.get(route) for route in ("", "state", "history")}


def answer_of(response):
    answer = content_of(response)
    assert response.status_code == answer.get("status", 200)
    return answer


def assert_refused(answer, status, code=None, field=None, hint=""):
    """An error in its one short form. `answer` is an HTTP response or what one decodes to."""
    error = answer_of(answer) if isinstance(answer, httpx.Response) else answer
    assert error.get("status") == status, error
    assert {"code", "detail"} <= error.keys() <= {"status", "code", "detail", "field", "expected"}
    assert len(error["detail"]) < 300 and len(error.get("field", "")) < 200, error
    assert code in (None, error["code"]) and field in (None, error.get("field")) and hint in error["detail"], error
    return error


def assert_close(found, expected, tolerance=1e-9, where=""):
    """Equal all through, numbers up to rounding."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_close(found[key], expected[key], tolerance, f"{where}.{key}")
    elif isinstance(expected, list) and expected and isinstance(expected[0], dict):
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, tolerance, f"{where}[{position}]")
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(np.array(found, float), expected, tolerance, tolerance, err_msg=where, strict=True)
    else:
        assert found == expected, where


def assert_agrees(session, learner):
    assert_close(session.get("state"), learner.state())
    assert_close(session.get(), {"name": session.name, **learner.describe()})
    assert_close(session.get("history"), learner.history())


def walk(random, count, width=3, row="phi"):
    """Off-policy transitions, among which episodes end both ways."""
    states = random.uniform(-1, 1, (count + 1, width)).round(3).tolist()
    return [
        {
            row: states[n],
            "reward": round(random.normal(), 3),
            f"{row}_next": states[n + 1],
            "rho": round(random.uniform(0.5, 1.5), 3),
            "terminated": bool(random.random() < 0.05),
            "truncated": bool(random.random() < 0.05),
        }
        for n in range(count)
    ]


def teach(learner, transitions, stream="default"):
    return [learner.learn(**transition, stream=stream) for transition in transitions][-1]


def as_columns(transitions):
    return {field: [transition[field] for transition in transitions] for field in transitions[0]}


def one_hot_columns(count, features):
    """A short message that is much work for an algorithm that keeps a matrix."""
    indptr = raw(np.arange(count + 1), "<i4")
    phi, phi_next = ({"indptr": indptr, "indices": raw((np.arange(count) + n) % features, "<i4")} for n in (0, 1))
    return {"columns": {"phi": phi, "reward": raw(np.ones(count)), "phi_next": phi_next}}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def start_request(server, method, path, headers, body=b""):
    """A bare connection on which a request has been sent, whole or not."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = "".join(f"{name}: {value}\r\n" for name, value in {"host": "localhost", **headers}.items())
    connection.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + body)
    return connection


def response_of(connection):
    """The status and the body of the next response on a bare connection."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def bare_websocket(session):
    """A WebSocket that reads only when the test does. `text_frame` makes what it sends."""
    headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": 13}
    headers["sec-websocket-key"] = "A" * 22 + "=="
    connection = start_request(session.server, "GET", f"{session.path}/stream", headers)
    assert connection.recv(4096).startswith(b"HTTP/1.1 101")
    return connection


def text_frame(message):
    body = encode(message)
    assert len(body) < 126
    return struct.pack("BB4x", 0x81, 0x80 | len(body)) + body


def send_until_blocked(connection, message, most=2**26):
    """Send one message over and over, reading nothing. Give how many went out whole, or None if `most` bytes did."""
    frame, sent = text_frame(message), 0
    frames = frame * 1000
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    connection.settimeout(0.5)
    with suppress(TimeoutError):
        while sent < most:
            sent += connection.send(frames[sent % len(frames) :])
        return None
    connection.settimeout(30)
    return sent // len(frame)


def copy_with_log(store, target):
    """A SQLite store that is open, as a kill would leave it."""
    for suffix in ("", "-wal"):
        shutil.copy(f"{store}{suffix}", f"{target}{suffix}")


def refused_start(*options, env=None):
    """The one line with which `tdserve serve` declines to start."""
    command = [*TDSERVE, "serve", "--port", str(free_port()), *map(str, options)]
    result = subprocess.run(command, env=clean_environment(**env or {}), capture_output=True, text=True, timeout=30)
    assert result.returncode > 0 and not result.stdout
    (line,) = result.stderr.splitlines()
    return line


def metrics(server):
    lines = server.http.get("/metrics").raise_for_status().text.splitlines()
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}
