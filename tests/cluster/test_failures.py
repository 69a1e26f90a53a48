"""Clients stream through HAProxy while a node or the database fails."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tdserve_client import Client
from tests.cluster.work import SETTINGS, TOKEN, assert_holds, learned_in_process, transitions

BACK_WITHIN = 10  # seconds
BURST = 20


class Feeder:
    """A simulator that sends bursts of transitions to its own session, and remembers those that were answered."""

    def __init__(self, url, name, number):
        self.name = name
        self.settings = SETTINGS[number % len(SETTINGS)]
        self.answered = []
        self._client = Client(url, TOKEN, transport="http" if number % 2 else "ws", message_size=512)

    def run(self, stopping):
        with self._client as client, client.session(self.name, **self.settings).stream() as stream:
            while not stopping.wait(0.01):
                burst = transitions(BURST, seed=len(self.answered))
                for transition in burst:
                    stream.send(**transition)
                stream.flush()
                self.answered += burst


def wait_for_progress(count, by):
    """Wait until each of the numbers that `count` gives has grown by so much."""
    started, goals = time.monotonic(), np.add(count(), by)
    while np.any(count() < goals):
        assert time.monotonic() - started < BACK_WITHIN
        time.sleep(0.02)
    return time.monotonic() - started


def wait_for_service(feeders):
    # Two bursts, as one may have been on its way.
    seconds = wait_for_progress(lambda: [len(feeder.answered) for feeder in feeders], 2 * BURST)
    print(f"every client was served within {seconds:.1f} s")


def wait_for_traffic(node):
    def learned():
        return float(re.search(r"^tdserve_transitions_total (.+)$", node.http.get("/metrics").text, re.MULTILINE)[1])

    wait_for_progress(learned, 10 * BURST)


@contextmanager
def streaming(proxy, nodes, prefix):
    """Keep feeders running on both nodes. At the end, compare each session with an unbroken run of what was answered.

    The names are fixed, so that each test's sessions are spread the same way on every run.
    """
    feeders = [Feeder(proxy.url, f"{prefix}-{number}", number) for number in range(12)]
    stopping = threading.Event()
    with ThreadPoolExecutor(len(feeders)) as threads:
        runs = [threads.submit(feeder.run, stopping) for feeder in feeders]
        try:
            wait_for_service(feeders)
            for node in nodes:
                wait_for_traffic(node)
            yield feeders
            wait_for_service(feeders)
        finally:
            stopping.set()
            for run in runs:
                run.result()
    for feeder in feeders:
        assert_holds(proxy, feeder.name, learned_in_process(feeder.settings, feeder.answered))


def test_a_node_killed_and_started_again(nodes, proxy):
    node = nodes[0]
    with streaming(proxy, nodes, "killed") as feeders:
        node.kill()
        try:
            wait_for_service(feeders)
        finally:
            node.start()
        wait_for_traffic(node)


def test_a_node_paused_and_resumed(nodes, proxy):
    """It wakes with stale sessions, and with messages in hand that have since been resent to the other node."""
    node = nodes[1]
    with streaming(proxy, nodes, "paused") as feeders:
        node.process.send_signal(signal.SIGSTOP)
        try:
            wait_for_service(feeders)
        finally:
            node.process.send_signal(signal.SIGCONT)
        wait_for_traffic(node)


@pytest.mark.parametrize("mode", ["fast", "immediate"], ids=["stopped", "crashed"])
def test_the_database_restarted(postgres, nodes, proxy, name, mode):
    path = f"/v1/sessions/{name}"
    kept, refused = transitions(2)
    proxy.http.put(path, json=SETTINGS[0]).raise_for_status()
    proxy.http.post(f"{path}/transitions", json=kept).raise_for_status()
    with streaming(proxy, nodes, f"database-{mode}"):
        postgres.stop(mode)
        try:
            for server in [proxy, *nodes]:
                for response in [
                    server.http.post(f"{path}/transitions", json=refused),
                    server.http.put(f"{path}-new", json=SETTINGS[0]),
                    server.http.post(f"{path}/reset"),
                    server.http.delete(path),
                ]:
                    assert (response.status_code, response.json()["code"]) == (503, "unavailable")
        finally:
            postgres.start()
    assert_holds(proxy, name, learned_in_process(SETTINGS[0], [kept]))
    assert proxy.http.get(f"{path}-new").status_code == 404
