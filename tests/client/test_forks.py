"""Each case is a script of its own, as a fork of the test process would take pytest along."""

import os
import subprocess
import sys

import pytest

from tests.client.common import TRACED

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

START = """
import multiprocessing, os, sys, threading
from tdserve_client import Client, TdserveError

client = Client(sys.argv[1], transport=sys.argv[3])
session = client.session(sys.argv[2])
step = [1] * 13, 1, [0] * 13
session.learn(*step)
stream = session.stream()
stream.send(*step)
stream.flush()
"""
END = """
stream.send(*step)
stream.close()
assert not session.learn(*step).duplicate
"""
IDLE_CHILDREN = """
for _ in range(5):
    stream.send(*step)
    if os.fork() == 0:
        sys.exit(0)
    assert os.wait()[1] == 0
"""
BUSY_CHILD_WITH_LOCKS_HELD = """
held, done = threading.Event(), threading.Event()
def hold():
    with session._channel.lock, stream._channel.lock, client._pool._lock, client._endpoint.changing(session.name):
        held.set()
        done.wait()
threading.Thread(target=hold).start()
held.wait()
stream.send(*step)
if os.fork() == 0:
    with client:
        session.learn(*step)
        session.update(alpha=0.02)
        for call in lambda: stream.send(*step), stream.flush:
            try:
                call()
                sys.exit(1)
            except TdserveError as error:
                assert error.code == "forked"
        stream.close()
    sys.exit(0)
status = os.wait()[1]
done.set()
assert status == 0
assert session.update(alpha=0.03)["config"]["alpha"] == 0.03
"""
WORKERS_THAT_DO_NOT_CLOSE = """
def work():
    session.stream().send(*step)
for _ in range(2):
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
"""


@pytest.mark.parametrize(
    ("script", "sent", "transport"),
    [
        (IDLE_CHILDREN, 5, "ws"),
        (BUSY_CHILD_WITH_LOCKS_HELD, 2, "ws"),
        (BUSY_CHILD_WITH_LOCKS_HELD, 2, "http"),
        (WORKERS_THAT_DO_NOT_CLOSE, 2, "ws"),
    ],
    ids=["idle children", "locks held", "locks held, http", "workers"],
)
def test_each_transition_is_learned_once_across_a_fork(server, client, name, script, sent, transport):
    session = client.session(name, **TRACED)
    command = [sys.executable, "-W", "ignore", "-c", START + script + END, server.url, name, transport]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stderr, session.steps) == (0, "", sent + 4)
