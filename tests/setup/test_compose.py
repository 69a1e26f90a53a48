"""compose.yaml's own commands and environment, as plain processes. Only the port and the volume's path are changed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.servers import TDSERVE, Server, clean_environment

ROOT = Path(__file__).parents[2]

# Stands in for Docker's name service, in every Python that has this on its path.
RESOLVER = """
import socket
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **more: resolve("127.0.0.1" if host == "server" else host, *rest, **more)
"""


def services_of(file):
    return yaml.safe_load((ROOT / file).read_text())["services"]


@contextmanager
def running(command, environment):
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def test_both_simulators_feed_the_server_which_keeps_its_store_in_the_volume(tmp_path):
    services = services_of("compose.yaml")
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    server = Server("unused")
    mount_point = services["server"]["volumes"][0].split(":")[1]
    inner_port = services["server"]["ports"][0].split(":")[-1]

    def launch(service):
        command = [word.replace(mount_point, str(tmp_path)) for word in services[service]["command"]]
        given = services[service].get("environment", {})
        environment = {name: value.replace(f":{inner_port}", f":{server.port}") for name, value in given.items()}
        return TDSERVE + command, clean_environment(
            PYTHONPATH=os.pathsep.join([str(tmp_path), *filter(None, sys.path)]),
            TDSERVE_PORT=str(server.port),
            **environment,
        )

    def steps():
        return {session["name"]: session["steps"] for session in server.http.get("/v1/sessions").json()["sessions"]}

    server.command, server.env = launch("server")
    server.may_fork = False
    with server, running(*launch("chain")) as chain, running(*launch("star")) as star:
        deadline = time.monotonic() + 60
        while min(steps().get(name, 0) for name in ["chain", "star"]) < 500:
            assert chain.poll() is None and star.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        assert server.http.get("/v1/sessions", headers={"Host": "elsewhere.example"}).status_code == 403
        for process in chain, star:
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
    assert (tmp_path / "tdserve.db").stat().st_size > 0


@pytest.mark.parametrize("file", ["compose.yaml", "deploy/compose.cluster.yaml"])
def test_the_one_published_port_is_on_loopback(file):
    ports = [port for service in services_of(file).values() for port in service.get("ports", [])]
    assert ports == ["127.0.0.1:8000:8000"]


def test_the_clusters_secrets_have_no_default():
    services = services_of("deploy/compose.cluster.yaml")
    for node in "node1", "node2":
        assert services[node]["environment"]["TDSERVE_TOKEN"].startswith("${TDSERVE_TOKEN:?")
        assert "--no-auth" not in services[node]["command"]
    assert services["postgres"]["environment"]["POSTGRES_PASSWORD"].startswith("${POSTGRES_PASSWORD:?")
