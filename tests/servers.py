"""Real server processes for tests."""

import multiprocessing
import os
import runpy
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


class Forked:
    """As Popen, for a `tdserve` command that is forked from a process which has spent the seconds of loading once."""

    def __init__(self, command, env, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        self._process = context.Process(target=self._run, args=(command[len(TDSERVE) :], env, log), daemon=True)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    @staticmethod
    def _run(arguments, env, log):
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
        os.environ.clear()
        os.environ.update(env)
        sys.argv[1:] = arguments
        runpy.run_module("tdserve", run_name="__main__")

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"the server still runs after {timeout} s"
        return self.poll()


class Server:
    """`tdserve serve` on a free port. It can be killed and started again on the same port and store."""

    may_fork = False  # under pytest, unless the process needs a setup of its own

    def __init__(self, store, *options, env=None, preexec_fn=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [*TDSERVE, "serve", "--port", str(self.port), "--store", str(store), *options]
        self.env = clean_environment(**(env or {}))
        self.preexec_fn = preexec_fn
        self.may_fork &= not preexec_fn and all(name.startswith("TDSERVE_") for name in env or ())
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115

    def start(self):
        if self.may_fork:
            self.process = Forked(self.command, self.env, self._log.name)
        else:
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
