"""Servers that are shared, since a start takes seconds. Each test gets them running and without sessions."""

import os
import resource
import sys
from functools import partial

import pytest

from tests.servers import TDSERVE, Server


def lend(server):
    logged = len(server.log())
    yield server
    survived, log = server.process.poll() is None, server.log()[logged:]
    if not survived:
        server.start()
    for session in server.http.get("/v1/sessions", params={"limit": 10_000}).json()["sessions"]:
        server.http.delete(f"/v1/sessions/{session['name']}").raise_for_status()
    assert survived and "Traceback" not in log, log


@pytest.fixture(scope="package")
def _small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    options = "--max-memory 32MiB --max-message 256KiB --max-features 100000 --max-matrix-features 64"
    options += " --allow-host learner.test --allow-origin https://lab.test"
    env = {"TDSERVE_MAX_JSON_MESSAGE": "64KiB", "WEB_CONCURRENCY": "3"}
    with Server("memory", *options.split(), env=env, preexec_fn=partial(os.chdir, folder)) as running:
        running.folder = folder
        yield running


@pytest.fixture(scope="package")
def _on_sqlite(tmp_path_factory):
    store = tmp_path_factory.mktemp("durable") / "tdserve.db"
    with Server(store) as running:
        running.store = store
        yield running


@pytest.fixture(scope="package")
def _on_postgres(postgres):
    store = postgres.new_database()
    with Server(store) as running:
        running.store = store
        yield running


@pytest.fixture(scope="package")
def _impatient():
    start = "import tdserve.api.server as s, tdserve.cli as c; s.STALL_SECONDS = s.CROWDED_STALL_SECONDS = 2; c.main()"
    files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (100, 300))
    server = Server("memory", "--max-memory", "256MiB", env={"OPENBLAS_NUM_THREADS": "1"}, preexec_fn=files)
    server.command[: len(TDSERVE)] = sys.executable, "-c", start
    with server:
        yield server


@pytest.fixture
def impatient(_impatient):
    """A server in memory with the least budget, that waits 2 s for a stalled peer, and may open 300 files."""
    yield from lend(_impatient)


@pytest.fixture
def small(_small):
    """A server in memory, with low limits, that runs in its own empty `folder`."""
    yield from lend(_small)


@pytest.fixture
def on_sqlite(_on_sqlite):
    """A server that may be stopped and started again. Its file is `store`."""
    yield from lend(_on_sqlite)


@pytest.fixture(params=["sqlite", "postgres"])
def durable(request):
    """The same on each database. `store` is a path or a URL."""
    yield from lend(request.getfixturevalue(f"_on_{request.param}"))
