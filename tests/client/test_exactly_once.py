import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

from tdserve_client import Client, TdserveError, pool
from tdserve_client.simulators import Chain
from tdserve_client.transport import channel, endpoint, links, retry
from tests.client.common import CROWD, TRACED, assert_learned, crowd_out_streams, one_by_one, part, wait_until
from tests.client.proxies import Proxy, message_proxy
from tests.servers import Server, free_port

ENDING = {"phi": [1] * 13, "reward": 1, "terminated": True}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PATIENCE", 0.1)
    monkeypatch.setattr(links, "PING_AFTER", 0.03)
    monkeypatch.setattr(links, "CONNECT_TIMEOUT", 0.3)


def test_five_kills_in_mid_stream_lose_and_repeat_nothing(tmp_path):
    configs = {
        "linear": {"algorithm": "tdc-ist", "features": 13, "gamma": 0.9},
        "trace": TRACED,
        "matrix": {"algorithm": "ntd", "features": 13, "gamma": 0.9},
    }
    streams, finished = {}, threading.Event()

    def run(name):
        chain = Chain()
        with client.session(name, **configs[name]).stream() as stream:
            streams[name] = stream
            while not finished.wait(0.002):
                for transition in one_by_one(chain.steps(25)):
                    stream.send(**transition)
        return stream.learned

    def wait_for_progress():
        wait_until(lambda: len(streams) == 3)
        goals = {stream: stream.learned + 1000 for stream in streams.values()}
        wait_until(lambda: all(stream.learned > goal for stream, goal in goals.items()))

    with (
        Server(tmp_path / "killed.db") as server,
        Client(server.url, retry_for=120, message_size=20_000) as client,
        ThreadPoolExecutor(3) as workers,
    ):
        runs = {name: workers.submit(run, name) for name in configs}
        try:
            for _ in range(5):
                wait_for_progress()
                server.kill()
                server.start()
            wait_for_progress()
        finally:
            finished.set()
        for name, config in configs.items():
            assert_learned(client.session(name), Chain().steps(runs[name].result()), config)


def test_a_paused_server_is_waited_for(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(endpoint, "HEALTH_TIMEOUT", 0.2)
    columns = Chain().steps(9000)
    with Server(tmp_path / "paused.db") as server, Client(server.url, retry_for=120) as client:
        session = client.session("paused", **TRACED)
        session.learn_many(**part(columns, 0, 1000))
        with Client(server.url, retry_for=0) as hasty:
            other = hasty.session("other", **TRACED)
            other.learn(**ENDING)
            server.process.send_signal(signal.SIGSTOP)
            with pytest.raises(TdserveError, match="1 unanswered transitions may or may not"):
                other.learn(**ENDING)
        threading.Timer(0.6, server.process.send_signal, [signal.SIGCONT]).start()
        session.learn_many(**part(columns, 1000, 8000))
        session.learn_many(**part(columns, 8000))
        assert_learned(session, columns)


@pytest.mark.parametrize("transport", ["ws", "http"])
def test_a_lost_reply_repeats_nothing(server, name, transport):
    columns = Chain().steps(2000)
    with Proxy(server) as proxy, Client(proxy.url, transport=transport, message_size=10_000) as client:
        session = client.session(name, **TRACED)
        proxy.losses = 2
        reply = session.learn(**one_by_one(columns)[0])
        assert (reply.applied, reply.steps, reply.duplicate, proxy.losses) == (1, 1, True, 0)
        proxy.losses = 3
        assert session.learn_many(**part(columns, 1)).applied == 1999
        assert proxy.losses == 0
        assert_learned(session, columns)

        session.reset()
        proxy.losses = 1
        with session.stream() as stream:
            stream.send(**ENDING)
            wait_until(lambda: stream.learned == 1)  # resent while the caller is quiet
        assert (session.steps, proxy.losses) == (1, 0)
        proxy.marker, proxy.losses = b"HTTP/1.1 204", 1
        session.delete()
        assert proxy.losses == 0


def test_a_proxys_error_pages_are_waited_out(server, name):
    with Proxy(server) as proxy, Client(proxy.url) as client:
        proxy.statuses = [502, 503, 504]
        session = client.session(name, **TRACED)
        proxy.statuses += [502, 503, 504]
        assert session.learn(**ENDING).steps == 1 and not proxy.statuses
        proxy.statuses = [500]
        with pytest.raises(TdserveError, match="HTTP 500"):
            client.session(name).learn(**ENDING)


def test_a_503_among_messages_sent_ahead_is_resent_with_those_behind_it(server, client, name):
    session, columns, refused = client.session(name, **TRACED), Chain().steps(2000), set()

    def intercept(socket, message):
        if message["seq"] in {0, 5, 6, 20, 30} - refused:
            refused.add(message["seq"])
            if message["seq"] == 30:
                socket.close(1012)
            return {"status": 503, "code": "unavailable", "detail": "the disk is full"}

    with message_proxy(server, name, intercept) as url, Client(url, message_size=5000) as proxied:
        proxied.session(name).learn_many(**columns)
    assert len(refused) == 5
    assert_learned(session, columns)


@pytest.mark.parametrize("answers_pings", [True, False])
def test_slow_work_outlasts_retry_for(server, client, name, impatient, answers_pings):
    session = client.session(name, **TRACED)

    def intercept(socket, message):
        if answers_pings:
            time.sleep(0.7)
        else:
            time.sleep(0.01)
            with socket.protocol_mutex:  # stops the reader, as a server does whose queue is full
                time.sleep(0.7)

    with message_proxy(server, name, intercept) as url, Client(url, retry_for=0.2) as proxied:
        assert proxied.session(name).learn(**ENDING).steps == session.steps == 1


def test_a_heavy_batch_outlasts_retry_for_and_so_do_calls_that_wait_behind_it(server, name, impatient):
    rows = sparse.random_array((4001, 600), density=0.005, format="csr", rng=0)
    with Client(server.url, retry_for=0) as client, ThreadPoolExecutor(1) as worker:
        session = client.session(name, algorithm="ntd", features=600, gamma=0.9, safeguard=False)
        heavy = worker.submit(session.learn_many, rows[:-1], np.ones(4000), rows[1:])
        light = 0
        while not heavy.done():
            session.describe()
            with session.stream() as stream:
                stream.send({"indices": [0]}, 1, terminated=True)
            light += 1
        assert session.steps == heavy.result().applied + light == 4000 + light


def test_a_server_that_has_lost_what_it_answered_is_not_passed_over(client, name, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "KEPT_LINKS", 1)
    session = client.session(name, **TRACED)
    session.learn(**ENDING)
    session.save(tmp_path / "older.npz")
    session.learn(**ENDING)
    client.session(f"{name}-other", **TRACED).learn(**ENDING)  # ends the first session's connection
    client.load(name, tmp_path / "older.npz", replace=True)
    with pytest.raises(TdserveError) as refusal:
        session.learn(**ENDING)
    assert (refusal.value.code, session.steps) == ("sequence", 1)


def test_a_peer_that_accepts_and_says_nothing_is_given_up(server, name, impatient):
    with Proxy(server) as proxy, Client(proxy.url, retry_for=0.3) as client:
        session = client.session(name, **TRACED)
        proxy.swallowing = True
        with pytest.raises(TdserveError, match="no answer") as refusal:
            session.learn(**ENDING)
        assert refusal.value.code == "unavailable"
        proxy.swallowing = False
        assert session.learn(**ENDING).steps == 2


def test_sending_ahead_stops_at_the_window(server, client, name, monkeypatch):
    monkeypatch.setattr(channel, "WINDOW_MESSAGES", 4)
    client.session(name, **TRACED)
    ahead = []

    def intercept(socket, message):
        with pytest.raises(TimeoutError):
            while True:
                ahead.append(socket.recv(timeout=0.3))
        return {"status": 507, "code": "out_of_memory", "detail": "full"}

    with (
        message_proxy(server, name, intercept) as url,
        Client(url, message_size=1000) as proxied,
        pytest.raises(TdserveError, match="full"),
    ):
        proxied.session(name).learn_many(**Chain().steps(1000))
    assert len(ahead) == 3


def test_a_forgotten_stream_gets_a_new_name_unless_a_message_is_in_doubt(server, client, name):
    client.session(name, **TRACED)
    forgotten = {"status": 409, "code": "sequence", "detail": "expected seq 0", "expected": 0}
    seen = []

    def intercept(socket, message):
        seen.append((message["stream"], message["seq"]))
        if len(seen) == 4:
            socket.close()
        return forgotten if message["seq"] else None

    with message_proxy(server, name, intercept) as url, Client(url) as proxied:
        session = proxied.session(name)
        assert [session.learn(**ENDING).steps for _ in range(2)] == [1, 2]
        with pytest.raises(TdserveError, match="may or may not") as refusal:
            session.learn(**ENDING)
        assert (refusal.value.code, refusal.value.expected) == ("sequence", 0)
        assert session.learn(**ENDING).steps == 3
    assert [seq for _, seq in seen] == [0, 1, 0, 1, 1, 0]
    assert len({stream for stream, _ in seen}) == 3


def test_a_slow_read_is_waited_for_and_asked_once(server, name, impatient):
    with Proxy(server) as proxy, Client(proxy.url, retry_for=0) as client:
        session = client.session(name, **TRACED)
        proxy.marker, proxy.delay = b'"nonzero"', 0.6
        assert session.weights().steps == 0
    assert sum(b"/weights" in request for request in proxy.requests) == 1


def test_a_change_whose_reply_is_lost_is_applied_once(server, client, name):
    direct = client.session(name, **TRACED)
    with Proxy(server) as proxy, Client(proxy.url) as proxied:
        session = proxied.session(name)
        proxy.marker, proxy.losses, proxy.on_loss = b"HTTP/1.1 200", 1, lambda: direct.learn(**ENDING)
        session.reset()
    assert (direct.steps, proxy.losses) == (1, 0)


def test_a_first_message_is_learned_once_though_its_stream_is_forgotten_before_the_resend(server, client, name):
    session = client.session(name, **TRACED)
    with Proxy(server) as proxy, Client(proxy.url) as proxied:
        proxy.losses, proxy.on_loss = 1, lambda: crowd_out_streams(server, name)
        assert proxied.session(name).learn(**ENDING).duplicate
    assert session.steps == 1 + CROWD
    assert session.describe()["diagnostics"]["forgotten_streams"] == 1


def test_a_server_that_never_comes_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    with Client(url, retry_for=0.1) as client, pytest.raises(TdserveError, match=url) as refusal:
        client.sessions()
    assert refusal.value.status == 503
