from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.cluster.work import AUTHORIZATION, TOKEN
from tests.haproxy import HAPROXY, Proxy
from tests.servers import Server


@pytest.fixture(scope="package")
def nodes(postgres):
    """Two servers on one database."""
    database = postgres.new_database()
    pair = [Server(database, env={"TDSERVE_TOKEN": TOKEN}) for _ in range(2)]
    with ExitStack() as running, ThreadPoolExecutor() as threads:
        for node in threads.map(running.enter_context, pair):  # together, as they race to make the tables
            node.http.headers.update(AUTHORIZATION)
        yield pair
        for node in pair:
            assert "Traceback" not in node.log()


@pytest.fixture
def haproxy():
    if HAPROXY is None:
        pytest.skip("HAProxy is not installed")


@pytest.fixture
def proxy(haproxy, nodes):
    with Proxy(*nodes) as running:
        running.http.headers.update(AUTHORIZATION)
        yield running
