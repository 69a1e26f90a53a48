"""What was answered is kept, and what was not kept is never answered nor seen: on each database."""

import random
import resource
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psycopg
import pytest
from websockets.exceptions import ConnectionClosed

from tdserve import Learner
from tests.server.common import (
    PLAIN,
    STEP,
    TILED,
    TRACED,
    Session,
    assert_agrees,
    assert_refused,
    bare_websocket,
    copy_with_log,
    one_hot_columns,
    read_frame,
    send_frame,
    send_until_blocked,
    start_request,
    teach,
    wait_until,
    walk,
)
from tests.servers import Server

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")

SCHEDULE = {"initial": 0.05, "offset": 50, "power": 0.7}
WIDE = 2**17  # features, whose checkpoint takes several pieces
KINDS = [
    TRACED | {"alpha": SCHEDULE},
    TILED | {"alpha": 0.01},
    {"algorithm": "tdc-ist", "features": 3, "gamma": 0.9},
    {"algorithm": "ntd", "features": 3, "gamma": 0.9},
    TRACED | {"features": WIDE},
]


class Feeder:
    """Sends numbered messages and patches until the server dies. `learner` has had those that were answered."""

    def __init__(self, server, settings, seed):
        self.session, self.learner = Session(server, **settings), Learner(**settings)
        self._settings, self._random = settings, np.random.default_rng(seed)
        self._seqs, self._last_answered, self._unanswered = {"a": 0, "b": 0}, None, None
        self.answers = 0

    def feed(self):
        with suppress(httpx.TransportError):
            while True:
                self._unanswered = self._next()
                self._send()

    def check_and_resend(self):
        stored, message = self.session.get()["steps"], self._unanswered
        assert stored - self.learner.steps in (0, len(message.get("transitions", ())))
        if self._last_answered:
            assert self.session.learn(self._last_answered) == {"applied": 0, "duplicate": True, "steps": stored}
        self._send()
        assert_agrees(self.session, self.learner)

    def _next(self):
        random, wide = self._random, self._settings.get("features") == WIDE
        if "alpha" in self._settings and random.random() < (0.3 if wide else 0.05):
            return {"alpha": SCHEDULE | {"initial": random.uniform(0.005, 0.02)}}
        shape = (1, "obs") if "encoder" in self._settings else (3, "phi")
        transitions, stream = walk(random, random.choice([1, 1, 3, 60]), *shape), "ab"[random.integers(2)]
        for transition in transitions if wide else ():
            for row in ("phi", "phi_next"):
                transition[row] = {"indices": (random.integers(64, size=3) * 2047).tolist(), "values": transition[row]}
        return {"transitions": transitions, "stream": stream, "seq": self._seqs[stream]}

    def _send(self):
        message = self._unanswered
        if "alpha" in message:
            self.session.ok("PATCH", body=message)
            self.learner.update(**message)
        else:
            steps = self.session.learn(message)["steps"]
            assert teach(self.learner, message["transitions"], message["stream"]).steps == steps
            self._seqs[message["stream"]] += 1
            self._last_answered = message
        self.answers += 1


def holds_half_a_record(server, scratch):
    sql = """SELECT 1 FROM tdserve_pieces
        WHERE more = 1 AND (key + 1, generation) NOT IN (SELECT key, generation FROM tdserve_pieces)"""
    if isinstance(server.store, Path):
        copy_with_log(server.store, scratch)
    with closing(sqlite3.connect(scratch) if isinstance(server.store, Path) else psycopg.connect(server.store)) as db:
        return bool(db.execute(sql).fetchall())


def test_kill_9_at_any_moment_loses_nothing_answered(durable, tmp_path):
    feeders, moments = [Feeder(durable, settings, seed) for seed, settings in enumerate(KINDS)], random.Random(0)

    def is_frozen_within_a_checkpoint():
        durable.process.send_signal(signal.SIGCONT)
        time.sleep(moments.uniform(0, 0.03))
        durable.process.send_signal(signal.SIGSTOP)
        return holds_half_a_record(durable, tmp_path / "copy.db")

    for within_a_checkpoint in (False, True, False, True):
        goals = [(feeder, feeder.answers + 8) for feeder in feeders]
        with ThreadPoolExecutor(len(feeders)) as pool:
            feeding = [pool.submit(feeder.feed) for feeder in feeders]
            try:
                wait_until(lambda goals=goals: all(feeder.answers > goal for feeder, goal in goals))
                time.sleep(moments.uniform(0, 0.1))
                if within_a_checkpoint:
                    wait_until(is_frozen_within_a_checkpoint)
            finally:
                durable.kill()
                [done.result() for done in feeding]
        durable.start()
        for feeder in feeders:
            feeder.check_and_resend()


def test_sigterm_ends_within_10_s_behind_stalled_clients_and_a_long_message(durable):
    kept, flooded = Session(durable, **TRACED), Session(durable, **PLAIN)
    heavy = Session(durable, algorithm="ntd", features=1024, gamma=0.9)
    kept.learn(walk(np.random.default_rng(0), 20))
    before = kept.everything()
    with (
        start_request(durable, "POST", f"{kept.path}/transitions", {"content-length": 100}, b'{"phi') as stalled,
        bare_websocket(flooded) as never_read,
        heavy.connect() as busy,
        kept.connect() as idle,
    ):
        assert send_until_blocked(never_read, STEP)
        flooded_steps = flooded.get()["steps"]
        send_frame(busy, one_hot_columns(500_000, 1024), binary=True)
        time.sleep(0.2)
        assert kept.everything() == before  # others are served meanwhile
        durable.process.terminate()
        assert durable.process.wait(10) == 0
        with pytest.raises(ConnectionClosed) as closed:
            read_frame(idle)
        last_words = stalled.recv(4096)
    durable.start()
    assert closed.value.rcvd.code == 1012 and last_words[:12] in (b"", b"HTTP/1.1 503")
    assert kept.everything() == before
    assert flooded.get()["steps"] >= flooded_steps and heavy.get()["steps"] == 0


@contextmanager
def full_disk(server, file_size=0):
    """SQLite cannot write past `file_size`; PostgreSQL raises the error of a full disk."""
    if isinstance(server.store, Path):
        pid, kind = server.process.pid, resource.RLIMIT_FSIZE
        room = resource.prlimit(pid, kind)
        resource.prlimit(pid, kind, (file_size, room[1]))
        try:
            yield
        finally:
            resource.prlimit(pid, kind, room)
        return
    with psycopg.connect(server.store, autocommit=True) as database:
        database.execute("""
            CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER no_room BEFORE INSERT ON tdserve_pieces EXECUTE FUNCTION no_room()""")
        try:
            yield
        finally:
            database.execute("DROP FUNCTION no_room CASCADE")


@needs_prlimit
def test_a_full_disk_gives_503_is_never_seen_loses_nothing_and_passes(durable):
    session, learner, unborn = Session(durable, **TRACED), Learner(**TRACED), Session(durable)
    new, transitions = session.snapshot(), walk(np.random.default_rng(0), 200)
    messages = [transition | {"seq": seq} for seq, transition in enumerate(transitions)]
    session.send(messages[:20], "socket json")
    teach(learner, transitions[:20])
    with session.connect() as connection:
        with full_disk(durable):
            for changing in (
                ("POST", "transitions", messages[20]),
                ("POST", "transitions", messages[20]),  # it must not pass for a duplicate
                ("POST", "transitions", transitions),
                ("PATCH", "", {"alpha": 0.001}),
                ("POST", "reset"),
            ):
                assert_refused(session.call(*changing), 503, "unavailable")
                assert_agrees(session, learner)
            assert_refused(session.call("PUT", "snapshot", new, replace=True), 503, "unavailable")
            assert_refused(unborn.call("PUT", body=PLAIN), 503, "unavailable")
            for message in messages[20:]:
                send_frame(connection, message)
                assert message["seq"] % 20 or durable.http.get("/v1/sessions").json()["sessions"][0]["steps"] == 20
            assert {read_frame(connection).get("status") for _ in messages[20:]} <= {503, 409}
            assert session.learn(messages[19]) == {"applied": 0, "duplicate": True, "steps": 20}
        for message in messages[20:]:
            send_frame(connection, message)
        assert [read_frame(connection)["steps"] for _ in messages[20:]] == list(range(21, 201))
    teach(learner, transitions[20:])
    durable.kill()
    durable.start()
    assert_agrees(session, learner)
    assert_refused(unborn.call("GET"), 404)
    assert unborn.call("PUT", body=PLAIN).status_code == 201


@needs_prlimit
def test_a_disk_that_fills_in_the_middle_of_a_checkpoint_leaves_the_one_before(tmp_path):
    settings, step = TRACED | {"features": WIDE}, {"phi": {"indices": [7]}, "reward": 1, "phi_next": {"indices": [9]}}
    with Server(tmp_path / "filling.db") as server:
        server.store = tmp_path / "filling.db"
        session, learner = Session(server, **settings), Learner(**settings)
        for megabytes in (1.5, 2.5):
            session.learn(step)
            learner.learn(**step)
            with full_disk(server, int(megabytes * 2**20)):
                assert_refused(session.call("PATCH", body={"alpha": 0.001}), 503, "unavailable")
                assert_agrees(session, learner)
        wide = Session(server, **settings | {"features": 2**20})
        with full_disk(server):
            assert len(wide.snapshot()) > 2**23, "an export needs no room on a disk"
        session.learn(step)
        learner.learn(**step)
        server.kill()
        server.start()
        assert_agrees(session, learner)


@pytest.mark.parametrize("durable", ["postgres"], indirect=True)
def test_a_damaged_session_in_postgres_is_not_served_and_a_snapshot_mends_it(durable):
    damaged = Session(durable, **TRACED)
    damaged.learn(STEP)
    snapshot, before = damaged.snapshot(), damaged.everything()
    durable.kill()
    with psycopg.connect(durable.store) as database:
        database.execute("UPDATE tdserve_pieces SET data = set_byte(data, 20, get_byte(data, 20) # 1)")
    durable.start()
    assert_refused(damaged.call("GET", "weights"), 503, hint="damaged")
    assert Session(durable, **PLAIN).learn(STEP)["steps"] == 1
    damaged.ok("PUT", "snapshot", snapshot, replace=True)
    assert damaged.everything() == before
