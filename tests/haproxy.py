"""A real HAProxy for tests, run with the configuration that is shipped."""

import shutil
import subprocess
import time
from pathlib import Path

import httpx

from tests.servers import free_port

HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
CONFIG = Path(__file__).parents[1] / "deploy" / "haproxy.cfg"


class Proxy:
    """HAProxy on a free loopback port, in front of two running servers."""

    def __init__(self, first, second):
        self.port = free_port()
        address = f"127.0.0.1:{self.port}"
        self.url = f"http://{address}"
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self._env = {"LISTEN": address, "NODE_1": f"127.0.0.1:{first.port}", "NODE_2": f"127.0.0.1:{second.port}"}

    def __enter__(self):
        self.process = subprocess.Popen([HAPROXY, "-db", "-f", CONFIG], env=self._env)
        while self.process.poll() is None:
            try:
                self.http.get("/healthz")
                return self
            except httpx.ConnectError:
                time.sleep(0.03)
        raise RuntimeError("HAProxy did not start")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.http.close()
