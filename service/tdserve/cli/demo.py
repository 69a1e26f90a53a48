"""`tdserve demo`: the chain and the star, learned by a throw-away server."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tdserve.cli.simulate import DEFAULT_STEPS, feed
from tdserve.cli.terminal import interrupt_on_termination, progress_bar
from tdserve_client.errors import TdserveError, Unavailable

if TYPE_CHECKING:
    from tdserve_client import Client

LEARNERS: dict[str, dict[str, Any]] = {
    "tdc-ist": {"algorithm": "tdc-ist"},
    "ntd": {"algorithm": "ntd"},
    "sparse": {"algorithm": "auto", "eta": "auto"},
}
SHOWN = {"chain": ["tdc-ist", "ntd", "sparse"], "star": ["ntd", "sparse"]}
INTRODUCTION = """\
Each column is a session with default settings; "sparse" names no algorithm, and sets only "eta": "auto".
The RMSVE is the error against the true values; the RMSPBE is 0 at the TD solution, where TD methods aim."""
TITLES = {
    "chain": "The chain: a random walk on 7 states. Of its 13 features, 10 are noise",
    "star": "The star: 7 states, learned off-policy, all worth 0. Of its 28 features, 20 are noise",
}


def demo() -> None:
    """Start a throw-away server, and watch it learn the chain and the star."""
    from tdserve.cli.comparison import print_comparison
    from tdserve_client.simulators import Chain, Star

    interrupt_on_termination()
    print("Starting a server. The first start compiles its kernels, which takes a while.", flush=True)
    with throw_away_server() as client:
        print(f"It listens at {client.url}.\n\n{INTRODUCTION}")
        for name, problem in ("chain", Chain), ("star", Star):
            print(f"\n{TITLES[name]}. {DEFAULT_STEPS[name]:,} steps:\n", flush=True)
            sessions = {}
            for label in SHOWN[name]:
                simulator = problem(seed=0)
                sessions[label] = client.session(f"{name}-{label}", **simulator.settings, **LEARNERS[label])
                feed(simulator, sessions[label], DEFAULT_STEPS[name])
            print_comparison(simulator, sessions)
    print("\nThat server is gone. For one that stays, run `tdserve serve`, and `tdserve simulate chain` beside it.")


@contextmanager
def throw_away_server() -> Iterator["Client"]:
    """A client of a real server process, which stores nothing and ignores the user's TDSERVE_ settings."""
    from tdserve_client import Client

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TDSERVE_")}
    command = [sys.executable, "-P", "-m", "tdserve", "serve", "--port", str(port), "--store", "memory"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment | {"TDSERVE_TOKEN": token}, stdout=log, stderr=log) as server,
    ):
        try:
            with Client(f"http://127.0.0.1:{port}", token, retry_for=1) as client:
                if not _wait_until_ready(client, server):
                    log.seek(0)
                    cause = log.read().strip().rpartition("\n")[2] or f"exit status {server.returncode}"
                    raise Unavailable("unavailable", f"the demo's server did not start: {cause}")
                yield client
        finally:
            server.kill()


def _wait_until_ready(client: "Client", server: subprocess.Popen[bytes]) -> bool:
    with progress_bar() as progress:
        progress.add_task("Starting", total=None, note="")
        while server.poll() is None:
            try:
                client.sessions()
                return True
            except TdserveError as error:
                if error.status != 503:
                    raise
    return False
