"""tdserve, storing everything, beside the plain service and Vowpal Wabbit's daemon."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import httpx
import msgspec

from benchmarks import load, peers
from benchmarks.common import GIVEN, TDC_IST, as_objects, cycle, dense, interleaved, product, rate, table, verdict
from tdserve_client import Client

SIZES = (20, 300, 3000)
POST, AHEAD, WAITING = "one a POST, 16 connections", "one a WebSocket message, sent ahead", "the same, waiting"
BATCHES, SEND = "MessagePack batches", "`stream.send`, one a call"
TARGETS = {
    POST: {20: 3, 300: 3},
    AHEAD: {20: 2, 300: 1.3},
    WAITING: {20: 0.9, 300: 0.9},
    BATCHES: {20: 15, 300: 4},
    SEND: {20: 2, 300: 2},
}


class Workload:
    """The same transitions in each form that is sent."""

    def __init__(self, features: int) -> None:
        self.features, self.batch_rows = features, 2**19 // (16 * features + 8)
        self.columns = dense(max(self.batch_rows, 128), features)
        objects = as_objects({name: column[:128] for name, column in self.columns.items()})
        self.bodies = [json.dumps(transition).encode() for transition in objects]
        self.frames = [load.frame(body) for body in self.bodies]
        raw = {name: column[: self.batch_rows].tobytes() for name, column in self.columns.items()}
        self.batch = load.frame(msgspec.msgpack.encode({"columns": raw}), binary=True)
        self.lines = [
            f"{t['reward']:.6g} | {' '.join(f'{j}:{x:.6g}' for j, x in enumerate(t['phi']))}\n".encode()
            for t in objects
        ]


class Contender:
    """A server that speaks our routes. Each run has a new session, which must hold what was answered."""

    made = 0

    def __init__(self, port: int, settings: dict[str, object], work: Workload) -> None:
        self._port, self._settings, self._work = port, {**settings, "features": work.features}, work
        self._url = f"http://127.0.0.1:{port}"
        self.busy = 0.0

    def measure(self, path: str) -> float:
        Contender.made += 1
        name = f"bench-{Contender.made}"
        with httpx.Client(base_url=f"{self._url}/v1/sessions/") as http:
            http.put(name, json=self._settings).raise_for_status()
            run = self._run(path, name)
            learned = run.answered * (self._work.batch_rows if path == BATCHES else 1)
            assert http.get(f"{name}/state").json()["steps"] == learned, "an answered transition was not learned"
        self.busy = run.busy
        return learned / run.seconds

    def _run(self, path: str, name: str) -> load.Run:
        work = self._work
        if path == POST:
            return load.posts(self._port, [load.request(name, body) for body in work.bodies])
        if path == SEND:
            return self._send(name)
        with load.open_socket(self._port, name) as connection:
            if path == WAITING:
                return load.waiting(connection, work.frames)
            if path == BATCHES:
                return load.ahead(connection, work.batch, 1, 8)
            return load.ahead(connection, cycle(work.frames, 128), 128, 8)

    def _send(self, name: str) -> load.Run:
        transitions = list(zip(*self._work.columns.values(), strict=True))
        with Client(self._url) as client:
            session, sent = client.session(name, **self._settings), 0
            started, used = time.perf_counter(), time.process_time()
            with session.stream() as stream:
                while time.perf_counter() < started + load.SECONDS:
                    for phi, reward, phi_next in transitions:
                        stream.send(phi, reward, phi_next)
                    sent += len(transitions)
            elapsed = time.perf_counter() - started
        return load.Run(sent, elapsed, (time.process_time() - used) / elapsed)


def daemon_rate(port: int, work: Workload) -> float:
    with load.connect(port) as connection:
        run = load.ahead(connection, cycle(work.lines, 256), 256, 8, load.count_lines)
    return run.answered / run.seconds


def main() -> None:
    row = table("Over a socket, transitions a second", "path", "k", "tdserve", "peer", "peer's", "ratio", "load's core")
    with ExitStack() as stack:
        ours, plain = stack.enter_context(product()).port, stack.enter_context(peers.plain_service())
        daemon = stack.enter_context(peers.daemon()) if peers.can_run_daemon() else None
        for work in map(Workload, SIZES):
            us, them = Contender(ours, TDC_IST, work), Contender(plain, GIVEN, work)
            for path, targets in TARGETS.items():
                rivals: dict[str, Callable[[], float]] = {}
                if path in (POST, AHEAD, WAITING):
                    rivals["plain"] = partial(them.measure, path)
                if daemon and path in (AHEAD, BATCHES, SEND):
                    rivals["daemon"] = partial(daemon_rate, daemon, work)
                our_rate, *rates = interleaved(partial(us.measure, path), *rivals.values())
                for place, (peer, theirs) in enumerate(zip(rivals, rates, strict=True)):
                    target, ratio = None if place else targets.get(work.features), our_rate / theirs
                    shown = verdict(ratio, least=target) if target else f"{ratio:.3g}x"
                    row(path, work.features, rate(our_rate), peer, rate(theirs), shown, f"{us.busy:.0%}")
                if not rivals:
                    row(path, work.features, rate(our_rate), "none", "", "", f"{us.busy:.0%}")
    if not daemon:
        print("\nThe daemon was left out: it needs the vowpalwabbit package, and `unshare` and `ip` on Linux.")
