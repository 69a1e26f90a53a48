"""A sparse row costs its non-zeros: the time for a transition at k = 2^20 over that at k = 2^12."""

import json
from functools import partial

from benchmarks import load
from benchmarks.common import TDC_IST, as_objects, interleaved, product, seconds, sparse, table, verdict
from tdserve import Learner

SIZES = 2**12, 2**20
CASES = {
    "tdc-ist, given steps": TDC_IST,
    "tdc-ist, all auto": {"algorithm": "tdc-ist", "gamma": 0.9},
    "tdc-rda, auto steps": {"algorithm": "tdc-rda", "gamma": 0.9, "eta": 0.001},
    "tdrc, all auto": {"algorithm": "tdrc", "gamma": 0.9, "w_decay": "auto"},
    "td, trace_decay 0.8": {"algorithm": "td", "gamma": 0.9, "trace_decay": 0.8},
}


def in_process(learner: Learner, data: dict[str, object]) -> float:
    return seconds(learner.learn_many, **data) / len(data["reward"])


def one_at_a_time(port: int, name: str, frames: list[bytes]) -> float:
    with load.open_socket(port, name) as connection:
        run = load.waiting(connection, frames)
    return run.seconds / run.answered


def main() -> None:
    row = table("Sparse rows of 10 non-zeros, µs a transition", "settings", "through", "k = 2^12", "k = 2^20", "ratio")
    frames = {k: [load.frame(json.dumps(t).encode()) for t in as_objects(sparse(20_000, k))] for k in SIZES}
    with product() as server:
        for label, settings in CASES.items():
            count = 20_000 if "trace_decay" in settings else 200_000
            learners = [partial(in_process, Learner(features=k, **settings), sparse(count, k)) for k in SIZES]
            for k in SIZES:
                server.http.delete(f"/v1/sessions/k{k}")
                server.http.put(f"/v1/sessions/k{k}", json={"features": k, **settings}).raise_for_status()
            sockets = [partial(one_at_a_time, server.port, f"k{k}", frames[k]) for k in SIZES]
            for through, contenders in (("`learn_many`", learners), ("WebSocket, waiting", sockets)):
                small, large = interleaved(*contenders, rounds=3)
                row(label, through, f"{small * 1e6:.3g}", f"{large * 1e6:.3g}", verdict(large / small, most=3))
