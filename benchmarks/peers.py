"""What people would run in place of tdserve. Neither stores what it answers."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.load import connect
from tests.servers import free_port

# A network of its own with only loopback in it, since the daemon listens on every interface.
_ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ISOLATED = "BENCHMARKS_ISOLATED"  # set in the environment once inside it


def isolation() -> list[str]:
    """The command that runs another in a network of its own; empty where that cannot be done."""
    works = shutil.which("unshare") and not subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode
    return _ISOLATE if works else []


def can_run_daemon() -> bool:
    return ISOLATED in os.environ and importlib.util.find_spec("vowpalwabbit") is not None


@contextmanager
def _listening(*arguments: str) -> Iterator[int]:
    port = free_port()
    process = subprocess.Popen([sys.executable, "-m", *arguments, "--port", str(port)], start_new_session=True)
    try:
        for _ in range(600):
            try:
                connect(port).close()
                break
            except ConnectionRefusedError:
                time.sleep(0.05)
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def plain_service():
    return _listening("uvicorn", "benchmarks.baseline:app", "--no-access-log", "--log-level", "warning")


def daemon():
    return _listening("vowpalwabbit", "--daemon", "--foreground", "--num_children", "1", "--passes", "1", "--quiet")
