"""The stores and options with which the server starts, and those that it refuses."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import psycopg
import pytest

from tdserve import Learner
from tdserve.store.database import UnusableStoreError
from tdserve.store.sqlite import Sqlite
from tdserve.store.store import open_store
from tests.server.common import (
    PLAIN,
    STEP,
    TRACED,
    Session,
    assert_agrees,
    assert_refused,
    copy_with_log,
    refused_start,
    teach,
    walk,
)
from tests.servers import Server

MARK = 1234.5678  # a weight by which to find a session's bytes in the file


@pytest.fixture(scope="module")
def closed_store(tmp_path_factory):
    """The file of a server that was stopped, and beside it `killed.db` with its log, as a kill would have left it."""
    path, transitions = tmp_path_factory.mktemp("closed") / "tdserve.db", walk(np.random.default_rng(0), 30)
    with Server(path, "--sync", "always") as server:
        Session(server, "marked", **PLAIN | {"features": 5000, "theta0": [MARK] * 5000})
        Session(server, "traced", **TRACED).send(transitions)
        copy_with_log(path, path.with_name("killed.db"))
        assert server.stop() == 0
    assert not Path(f"{path}-wal").exists(), "a stopped server leaves one file, which is all there is to copy"
    return path


def run_sql(statement):
    def change(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(statement)

    return change


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def foreign_database(path):
    path.unlink()
    run_sql("CREATE TABLE recipes (name TEXT)")(path)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("spoil", "hint"),
    [
        (rewrite(lambda _: b"time,temperature\n" * 500), "not a tdserve store"),
        (rewrite(lambda data: data[: len(data) // 2]), "damaged"),
        (rewrite(lambda data: data[:50]), "damaged"),
        (rewrite(lambda data: bytes(100) + data[100:]), "damaged"),
        (rewrite(lambda data: data[:4096] + b"\xff" * 4096 + data[8192:]), "damaged"),
        (rewrite(lambda data: data.replace(np.array(MARK, ">f8").tobytes(), bytes(8))), "damaged"),
        (run_sql("DROP TABLE tdserve_pieces"), "damaged"),
        (foreign_database, "other program"),
        (run_sql("PRAGMA user_version = 3"), "format 3"),
    ],
    ids=["text", "half", "stump", "no header", "a bad page", "changed numbers", "a lost table", "foreign", "newer"],
)
def test_a_damaged_foreign_or_newer_file_is_refused_and_left_untouched(closed_store, tmp_path, spoil, hint):
    path = Path(shutil.copy(closed_store, tmp_path))
    spoil(path)
    before = files_in(tmp_path)
    with pytest.raises(UnusableStoreError, match=hint):
        open_store(str(path), False)
    assert files_in(tmp_path) == before


def test_the_command_refuses_in_one_line_and_leaves_a_killed_servers_log_alone(closed_store, tmp_path):
    newer, killed = shutil.copy(closed_store, tmp_path), tmp_path / "killed" / "tdserve.db"
    killed.parent.mkdir()
    with closing(sqlite3.connect(newer, isolation_level=None)) as connection:
        connection.execute("PRAGMA user_version = 3")
        copy_with_log(newer, killed)
    before = files_in(killed.parent)
    assert f"{killed} has format 3" in refused_start("--store", killed)
    assert files_in(killed.parent).items() >= before.items()


def test_with_sync_always_each_commit_is_synced_and_survives_a_kill(closed_store, tmp_path):
    with closing(Sqlite(tmp_path / "synced.db", True)) as database:
        assert list(database.execute("PRAGMA synchronous")) == [(2,)]  # FULL
    learner = Learner(**TRACED)
    teach(learner, walk(np.random.default_rng(0), 30))
    copy_with_log(closed_store.with_name("killed.db"), tmp_path / "killed.db")
    with Server(tmp_path / "killed.db", env={"TDSERVE_SYNC": "always"}) as server:
        assert_agrees(Session(server, "traced"), learner)


def test_a_newer_postgres_store_is_refused(postgres):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as database:
        database.execute("CREATE TABLE tdserve_format AS SELECT 3 AS version")
        with pytest.raises(UnusableStoreError, match="format 3"):
            open_store(url, False)
        assert database.execute("SELECT to_regclass('tdserve_sessions')").fetchone() == (None,)


def test_a_place_that_cannot_hold_a_store_is_refused(tmp_path):
    for place in (tmp_path, tmp_path / "missing" / "tdserve.db", "mysql://localhost/td", ""):
        with pytest.raises(UnusableStoreError):
            open_store(str(place), False)
    assert not files_in(tmp_path)


def test_a_second_server_on_the_file_is_refused_and_the_first_goes_on(on_sqlite):
    session = Session(on_sqlite, **PLAIN)
    assert "in use" in refused_start(env={"TDSERVE_STORE": str(on_sqlite.store)})
    assert session.learn(STEP)["steps"] == 1


def test_a_port_in_use_is_named(server):
    assert str(server.port) in refused_start("--store", "memory", "--port", server.port)


def test_a_bad_option_is_named():
    assert "--max-memory" in refused_start("--max-memory", "lots")


def test_web_concurrency_starts_no_second_worker(small):
    assert small.env["WEB_CONCURRENCY"] == "3"
    assert not psutil.Process(small.process.pid).children()


def test_the_memory_store_writes_no_file_and_forgets(small):
    session = Session(small, **PLAIN)
    session.learn(STEP)
    assert small.stop() == 0
    small.start()
    assert_refused(session.call("GET"), 404)
    assert not files_in(small.folder)
