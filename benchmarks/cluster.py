"""One node and two, on PostgreSQL behind HAProxy: `python -m benchmarks.cluster`.

Everything shares this machine's cores, so it also reports the processor time that each part spends on a message.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import psutil

from benchmarks import load
from benchmarks.common import ROUNDS, TDC_IST, dense, rate, table
from tests.haproxy import Proxy
from tests.postgres import Postgres
from tests.servers import Server

NAMES = [f"bench-{number}" for number in range(16)]
FEATURES = 20


class Traffic(NamedTuple):
    label: str
    rows: int  # transitions in a message
    messages: int  # written to a socket at once
    blocks: int  # such writes that may be unanswered


TRAFFIC = [
    Traffic("1 transition, waiting", 1, 1, 1),
    Traffic("1 transition, sent ahead", 1, 64, 2),
    Traffic("1,000 transitions", 1000, 1, 4),
]


def feed(port: int, traffic: Traffic, name: str) -> int:
    """Keep one session busy, and count the messages that were answered."""
    columns = {field: column.tobytes() for field, column in dense(traffic.rows, FEATURES).items()}
    frame = load.frame(msgspec.msgpack.encode({"columns": columns}), binary=True)
    with load.open_socket(port, name) as connection:
        return load.ahead(connection, frame * traffic.messages, traffic.messages, traffic.blocks).answered


def processor_seconds(pids: Sequence[int]) -> float:
    """Of these processes and their children, living or ended."""
    total = 0.0
    for parent in map(psutil.Process, pids):
        for process in [parent, *parent.children()]:
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


def measure(nodes: Sequence[Server], postgres: Postgres, traffic: Traffic) -> list[float]:
    """Transitions a second; then the microseconds that a message takes of the nodes, PostgreSQL and HAProxy."""
    with Proxy(nodes[0], nodes[-1]) as proxy, ThreadPoolExecutor(len(NAMES)) as threads:
        for name in NAMES:
            proxy.http.put(f"/v1/sessions/{name}", json={**TDC_IST, "features": FEATURES}).raise_for_status()
        parts = [node.process.pid for node in nodes], [postgres.pid], [proxy.process.pid]
        before, started = np.array([processor_seconds(pids) for pids in parts]), time.perf_counter()
        answered = list(threads.map(partial(feed, proxy.port, traffic), NAMES))
        elapsed = time.perf_counter() - started
        spent = np.array([processor_seconds(pids) for pids in parts]) - before
        for name, count in zip(NAMES, answered, strict=True):
            steps = proxy.http.get(f"/v1/sessions/{name}").json()["steps"]
            assert steps == count * traffic.rows, "an answered transition was not learned"
            proxy.http.delete(f"/v1/sessions/{name}").raise_for_status()
    return [sum(answered) * traffic.rows / elapsed, *(1e6 * spent / sum(answered))]


def main() -> None:
    row = table("A cluster", "a message", "nodes", "transitions/s", "nodes, µs", "PostgreSQL, µs", "HAProxy, µs")
    with Postgres() as postgres:
        database = postgres.new_database()
        with Server(database) as first, Server(database) as second:
            clusters = [first], [first, second]
            for traffic in TRAFFIC:
                rounds = [[measure(nodes, postgres, traffic) for nodes in clusters] for _ in range(ROUNDS)]
                for nodes, (speed, *costs) in zip(clusters, np.median(rounds, axis=0), strict=True):
                    row(traffic.label, len(nodes), rate(speed), *map(rate, costs))


if __name__ == "__main__":
    main()
