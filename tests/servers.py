"""Real server processes for tests."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import httpx

TDSERVE = [sys.executable, "-m", "tdserve"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("TDSERVE_")} | extra


class Server:
    """`tdserve serve` on a free port. It can be killed and started again on the same port and store."""

    def __init__(self, store, *options, env=None, preexec_fn=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [*TDSERVE, "serve", "--port", str(self.port), "--store", str(store), *options]
        self.env = clean_environment(**(env or {}))
        self.preexec_fn = preexec_fn
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115

    def start(self):
        self.process = subprocess.Popen(
            self.command, env=self.env, stdout=self._log, stderr=subprocess.STDOUT, preexec_fn=self.preexec_fn
        )
        deadline = time.monotonic() + 180  # the first start compiles the kernels
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.http.get("/healthz").raise_for_status()
                return self
            except httpx.TransportError:
                time.sleep(0.03)
        self.process.kill()
        raise RuntimeError(f"the server did not start:\n{self.log()}")

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def socket_url(self, name):
        return f"ws://127.0.0.1:{self.port}/v1/sessions/{name}/stream"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.http.close()
        self._log.close()
