"""Servers that are shared, since a start takes seconds. Each test gets them running and without sessions."""

import os
from functools import partial

import pytest

from tests.servers import Server

pytest.register_assert_rewrite("tests.server.common")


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
