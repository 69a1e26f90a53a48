"""The store on databases as others have set them up."""

import asyncio
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest

from tdserve.learning import kinds
from tdserve.sessions.calls import Call
from tdserve.sessions.directory import Directory
from tdserve.sessions.limits import Limits
from tdserve.store.database import UnusableStoreError
from tdserve.store.sqlite import Sqlite
from tdserve.store.store import Store, open_store
from tests.server.common import PLAIN, wait_until
from tests.servers import free_port

PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
NAMES = [f"name-{n}" for n in range(8)]


def exercise(*stores):
    """Nodes create the same sessions at once, then change, list and delete them."""

    async def use(number, directory):
        for count, name in enumerate(NAMES):
            await directory[name].create(Call(lambda: True, f"node-{number}", count), kinds.resolve(PLAIN))
            await directory[name].reset(Call(lambda: True))
        assert [session["name"] for session in (await directory.page("", 100, False))["sessions"]] == NAMES

    async def run():
        directories = [Directory(store, Limits(2**30)) for store in stores]
        await asyncio.gather(*map(use, range(len(stores)), directories))
        for name in NAMES:
            await directories[0][name].delete(Call(lambda: True))
        for store in stores:
            await store.close()

    asyncio.run(run())


def test_a_sql_ascii_database_that_is_serializable_by_default(postgres):
    url = postgres.new_database("--encoding=SQL_ASCII", "--template=template0")
    with psycopg.connect(url, autocommit=True) as database:
        database.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = serializable")
    exercise(*(open_store(url, False) for _ in range(3)))


@pytest.fixture
def pooled(postgres):
    """The URL of a database behind PgBouncer, whose clients all share one backend, a transaction at a time."""
    if PGBOUNCER is None:
        pytest.skip("PgBouncer is not installed")
    port, name = free_port(), postgres.new_database().rpartition("/")[2]

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tdserve\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with subprocess.Popen([PGBOUNCER, "--quiet", config], user="nobody" if os.geteuid() == 0 else None) as pooler:
            try:
                wait_until(is_listening)
                yield f"postgresql://tdserve@127.0.0.1:{port}/{name}"
            finally:
                pooler.kill()


def test_behind_a_pooler_it_works_and_leaves_no_setting_to_other_clients(pooled):
    exercise(open_store(pooled, False), open_store(pooled, False))
    with psycopg.connect(pooled) as other:
        assert other.execute("SHOW lock_timeout").fetchone() == ("0",)


def test_a_connection_that_the_database_ended_is_replaced_unnoticed_without_select_poll(postgres, monkeypatch):
    url = postgres.new_database()
    store = open_store(url, False)
    with psycopg.connect(url, autocommit=True) as database:
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        database.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")
    monkeypatch.delattr("select.poll")
    exercise(store)


def test_sqlite_is_asked_nothing_that_came_after_3_24_and_an_older_one_is_refused(tmp_path, monkeypatch):
    database, asked = Sqlite(tmp_path / "tdserve.db", False), []
    database._connection.set_trace_callback(asked.append)
    exercise(Store(database))
    assert asked and not any("RETURNING" in statement for statement in asked)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(UnusableStoreError, match=r"3\.24"):
        open_store("memory", False)


def test_on_macos_a_sync_flushes_the_drive(tmp_path, monkeypatch):
    commands = []
    with closing(Sqlite(tmp_path / "tdserve.db", False)) as database, monkeypatch.context() as macos:
        assert list(database.execute("PRAGMA fullfsync")) == [(1,)]
        macos.setattr(sys, "platform", "darwin")
        macos.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
        macos.setattr("fcntl.fcntl", lambda _, command: commands.append(command))
        database.sync()
    assert commands == [51]
