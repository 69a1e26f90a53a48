import pytest

from tdserve_client import Client


@pytest.fixture
def client(server):
    with Client(server.url, token="") as connected:
        yield connected
