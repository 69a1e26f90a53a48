"""Many sessions, heavy sessions and long runs: waits, memory, the file's size and start-up."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import psutil

from benchmarks import load
from benchmarks.common import TDC_IST, as_objects, dense, interleaved, product, seconds, table, verdict
from tdserve_client import Client
from tests.servers import TDSERVE, Server

SMALL = {"features": 20, **TDC_IST}
ONE = as_objects(dense(1, 20))[0]
MB = 1e6


def resident(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss


def create(server: Server, name: str, settings: dict[str, object]) -> None:
    server.http.delete(f"/v1/sessions/{name}")
    server.http.put(f"/v1/sessions/{name}", json=settings).raise_for_status()


def controller(row) -> None:
    transitions = list(zip(*dense(300, 500).values(), strict=True))
    with product() as server, Client(server.url) as client:
        for name, settings, fresh in (
            ("ntd", {"algorithm": "ntd"}, True),
            ("lstd-ridge", {"algorithm": "lstd", "ridge": 1}, True),
            ("lstd-not-fresh", {"algorithm": "lstd"}, False),
            ("lstd-solving", {"algorithm": "lstd"}, True),
        ):
            session = client.session(name, features=500, gamma=0.9, **settings)
            session.learn_many(**dense(5000, 500))
            started = time.perf_counter()
            for phi, reward, phi_next in transitions:
                session.learn(phi, reward, phi_next)
                session.predict(phi_next, fresh=fresh)
            step = (time.perf_counter() - started) / len(transitions)
            row(f"client `learn` then `predict`, k = 500: {name}", f"{step * 1e3:.2f} ms")


def heavy_sessions(row) -> None:
    body = msgspec.msgpack.encode({"columns": {name: column.tobytes() for name, column in dense(3000, 1000).items()}})
    with product() as server, ThreadPoolExecutor() as threads:

        def heavy(name: str) -> float:
            create(server, name, {"algorithm": "ntd", "features": 1000, "gamma": 0.9})
            headers, started = {"content-type": "application/msgpack"}, time.perf_counter()
            server.http.post(f"/v1/sessions/{name}/transitions", content=body, headers=headers).raise_for_status()
            return time.perf_counter() - started

        create(server, "small", SMALL)
        with load.open_socket(server.port, "small") as connection:
            frame, busy, worst = load.frame(json.dumps(ONE).encode()), threads.submit(heavy, "heavy"), 0.0
            while not busy.done():
                worst = max(worst, seconds(lambda: (connection.sendall(frame), connection.recv(4096))))
                time.sleep(0.002)
        label = f"a small session's worst wait ({worst * 1e3:.0f} ms) during {busy.result():.1f} s of ntd at k = 1,000"
        row(label, verdict(100 * worst / busy.result(), most=15, unit="%"))
        alone, together = heavy("heavy"), max(threads.map(heavy, ("heavy", "other")))
        row("two such batches at once: cores' worth of work", f"{2 * alone / together:.2f}")


def many_sessions(row) -> None:
    names, body = [f"s{n}" for n in range(10_000)], json.dumps(ONE).encode()
    with product() as server, product() as empty:
        for each in (server, empty):
            create(each, "small", SMALL)
        before = resident(server)
        load.posts(server.port, [load.request(n, json.dumps(SMALL).encode(), "", "PUT") for n in names], once=True)
        load.posts(server.port, [load.request(name, body) for name in names] * 12, once=True)
        row("memory for 10,000 small sessions", verdict((resident(server) - before) / MB, most=500, unit=" MB"))

        def post_rate(port: int) -> float:
            run = load.posts(port, [load.request("small", body)])
            return run.answered / run.seconds

        crowded, alone = interleaved(partial(post_rate, server.port), partial(post_rate, empty.port))
        row("one session's POST rate among them, over its rate alone", f"{crowded / alone:.2f}x")
        server.kill()
        row("start after `kill -9` with those sessions", verdict(seconds(server.start), most=3, unit=" s"))


def long_run(row) -> None:
    with product() as server:
        create(server, "long", SMALL)
        frame = load.frame(msgspec.msgpack.encode(as_objects(dense(10, 20))), binary=True)
        sizes, steps = [], 0
        for goal in (10**6, 10**7):
            while steps < goal:
                with load.open_socket(server.port, "long") as connection:
                    steps += 10 * load.ahead(connection, frame, 1, 1 if steps % 20 else 64).answered
            sizes.append((sum(file.stat().st_size for file in server.folder.iterdir()), resident(server)))
        for label, first, last in zip(("the store's files", "the process"), *sizes, strict=True):
            row(f"{label} after 10M transitions ({last / MB:.1f} MB), over 1M", verdict(last / first, most=1.2))
        server.kill()
        row("a warm start", verdict(seconds(server.start), most=3, unit=" s"))
        row("replay of that session", verdict(seconds(server.http.get, "/v1/sessions/long"), most=2, unit=" s"))
        assert server.http.get("/v1/sessions/long").json()["steps"] == steps, "an answered transition was lost"

        memory = []
        for first in range(0, 100_000, 20_000):
            bodies = (json.dumps({**ONE, "stream": f"stream-{n}", "seq": 0}) for n in range(first, first + 20_000))
            load.posts(server.port, [load.request("long", body.encode()) for body in bodies], once=True)
            memory.append(resident(server))
        row("the process after 100,000 new stream names, over 20,000", verdict(memory[-1] / memory[0], most=1.05))


def main() -> None:
    row = table("Scale", "what", "measured")
    for part in (controller, heavy_sessions, many_sessions, long_run):
        part(row)
    (helping,) = interleaved(partial(seconds, subprocess.run, [*TDSERVE, "--help"], capture_output=True))
    row("`tdserve --help`", verdict(helping, most=0.5, unit=" s"))
