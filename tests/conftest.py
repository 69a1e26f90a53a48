import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.postgres import PG_CTL, Postgres
from tests.servers import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
Server.may_fork = True
pytest.register_assert_rewrite("tests.server.common")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings, shared by the tests that neither stop nor fill it."""
    with Server(tmp_path_factory.mktemp("shared") / "tdserve.db") as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="session")
def postgres():
    """One PostgreSQL server. A test takes its own `new_database()`, and starts the server again if it stops it."""
    if PG_CTL is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres(fsync="off") as running:  # which only a power cut would show
        yield running


@pytest.fixture
def name():
    """A session name that no other test uses."""
    return f"test-{uuid.uuid4().hex[:12]}"
