"""tdserve, storing everything, beside the plain service and Vowpal Wabbit's daemon."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import httpx
import msgspec

from benchmarks import load, peers
from benchmarks.common import GIVEN, TDC_IST, as_objects, dense, interleaved, product, rate, seconds, table, verdict
from tdserve import Learner
from tdserve_client import Client

SIZES = (20, 100, 300, 3000)
BLOCK = 128  # messages that are sent in one write
OBSERVED, NUMBERED = "one JSON observation a message, sent ahead, 6 digits", "the same, numbered"
RAW, RAW_NUMBERED = "one raw MessagePack observation a message, sent ahead", "the same raw, numbered"
AHEAD, WAITING = "one JSON transition a message, sent ahead, 17 digits", "the same, waiting for each reply"
POST, BATCHES, SEND = "one a POST, 16 connections", "MessagePack batches", "`stream.send`, one a call"
# Each path's peers, and its floors against the first of them.
PATHS: dict[str, tuple[tuple[str, ...], dict[int, float]]] = {
    OBSERVED: (("daemon",), {20: 1.5, 300: 1}),
    NUMBERED: (("daemon",), {20: 1.5, 300: 1}),
    RAW: (("daemon",), {20: 2, 300: 2}),
    RAW_NUMBERED: (("daemon",), {20: 2, 300: 2}),
    AHEAD: (("plain", "daemon"), {20: 6, 300: 2.3}),
    WAITING: (("plain",), {20: 1.3, 300: 1.3}),
    POST: (("plain",), {20: 3, 300: 3}),
    BATCHES: (("daemon",), {20: 15, 300: 4}),
    SEND: (("daemon",), {20: 2, 300: 2}),
}
DEFAULT_FLOORS = {20: 0.5, 300: 0.5}  # of the client's `learn_many` against `Learner`'s, with the default learner


class Workload:
    """The same transitions in each form that is sent."""

    def __init__(self, features: int) -> None:
        self.features, self.batch_rows = features, 2**19 // (16 * features + 8)
        self.columns = dense(max(self.batch_rows, BLOCK), features)
        objects = as_objects({name: column[:BLOCK] for name, column in self.columns.items()})
        self.bodies = [json.dumps(transition).encode() for transition in objects]
        self.frames = [load.frame(body) for body in self.bodies]
        raw = {name: column[: self.batch_rows].tobytes() for name, column in self.columns.items()}
        self.batch = load.frame(msgspec.msgpack.encode({"columns": raw, "count": self.batch_rows}), binary=True)
        self.lines = b"".join(
            f"{t['reward']:.6g} | {' '.join(f'{j}:{x:.6g}' for j, x in enumerate(t['phi']))}\n".encode()
            for t in objects
        )
        self._rounded = [
            {"observe": [float(f"{x:.6g}") for x in t["phi"]], "reward": float(f"{t['reward']:.6g}")} for t in objects
        ]
        self._raw = [
            {"observe": row.tobytes(), "reward": t["reward"]}
            for row, t in zip(self.columns["phi"], objects, strict=False)
        ]

    def blocks(self, path: str) -> bytes | list[bytes]:
        if path in (NUMBERED, RAW_NUMBERED):
            return self._numbered[path == RAW_NUMBERED]
        if path == AHEAD:
            return b"".join(self.frames)
        return _block(self._raw if path == RAW else self._rounded, path == RAW)

    @cached_property
    def _numbered(self) -> list[list[bytes]]:
        """No numbered message can be sent twice, so these take some 100 MB."""
        starts = range(0, 2**26 // (8 * self.features + 200), BLOCK)
        return [
            [_block([m | {"stream": "s", "seq": seq} for seq, m in enumerate(messages, n)], binary) for n in starts]
            for binary, messages in ((False, self._rounded), (True, self._raw))
        ]


def _block(messages: list[dict[str, Any]], binary: bool) -> bytes:
    encode = msgspec.msgpack.encode if binary else msgspec.json.encode
    return b"".join(load.frame(encode(message), binary) for message in messages)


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
            learned -= path in (OBSERVED, NUMBERED, RAW, RAW_NUMBERED)  # the first observation ends no step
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
            return load.ahead(connection, work.blocks(path), BLOCK, 8)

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
        run = load.ahead(connection, 2 * work.lines, 2 * BLOCK, 8, load.count_lines)
    return run.answered / run.seconds


def default_learner_rates(url: str, features: int) -> list[float]:
    """Of `learn_many` through the client, and in-process."""
    count = 4_000_000 // features if features <= 100 else 10_000
    columns, settings = dense(count, features), {"features": features, "gamma": 0.9}

    def served() -> float:
        with Client(url) as client:
            session = client.session("default", **settings)
            elapsed = seconds(session.learn_many, **columns)
            session.delete()
        return count / elapsed

    return interleaved(served, lambda: count / seconds(Learner(**settings).learn_many, **columns))


def main() -> None:
    row = table("Over a socket, transitions a second", "path", "k", "tdserve", "peer", "peer's", "ratio", "load's core")

    def compare(
        path: str, features: int, ours: float, peer: str, theirs: float, floor: float | None, busy: str
    ) -> None:
        shown = verdict(ours / theirs, least=floor) if floor else f"{ours / theirs:.3g}x"
        row(path, features, rate(ours), peer, rate(theirs), shown, busy)

    with ExitStack() as stack:
        server, plain = stack.enter_context(product()), stack.enter_context(peers.plain_service())
        daemon = stack.enter_context(peers.daemon()) if peers.can_run_daemon() else None
        for work in map(Workload, SIZES):
            us, them = Contender(server.port, TDC_IST, work), Contender(plain, GIVEN, work)
            for path, (names, floors) in PATHS.items():
                rivals: dict[str, Callable[[], float]] = {
                    name: partial(them.measure, path) if name == "plain" else partial(daemon_rate, daemon, work)
                    for name in names
                    if daemon or name == "plain"
                }
                our_rate, *rates = interleaved(partial(us.measure, path), *rivals.values())
                for peer, theirs in zip(rivals, rates, strict=True):
                    floor = floors.get(work.features) if peer == names[0] else None
                    compare(path, work.features, our_rate, peer, theirs, floor, f"{us.busy:.0%}")
                if not rivals:
                    row(path, work.features, rate(our_rate), "none", "", "", f"{us.busy:.0%}")
        for features, floor in DEFAULT_FLOORS.items():
            served, in_process = default_learner_rates(server.url, features)
            compare("`learn_many`, default learner", features, served, "`Learner`", in_process, floor, "")
    if not daemon:
        print("\nThe daemon was left out: it needs the vowpalwabbit package, and `unshare` and `ip` on Linux.")
