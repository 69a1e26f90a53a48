"""Every algorithm, with automatic and given settings, through every interface, at a usual size and at ten times it."""

import json
import subprocess
import time
from functools import partial

from benchmarks import load
from benchmarks.common import as_objects, cycle, dense, product, rate, seconds, table
from tdserve import Learner
from tdserve.learning.algorithms.registry import METHODS
from tdserve_client import Client
from tests.servers import TDSERVE

SIZES = 20, 200
GIVEN = {"alpha": 1e-4, "eta": 0.01, "safeguard": False}
BRIEF = 0.15  # seconds a cell


def variants():
    for name, method in METHODS.items():
        if method.defaults.get("alpha", "auto") == "auto":
            yield name, "auto", {}
        given = {setting: value for setting, value in GIVEN.items() if setting in method.defaults}
        if method.defaults.get("eta", 0) is None:  # the defaults take no numbers
            yield name, "sparse", {"eta": "auto"}
            continue
        if name == "ilstd":  # which works on sums, so its step must fall
            given["alpha"] = {"initial": 0.1, "offset": 1, "power": 1}
        yield name, "given", given or {"ridge": 1.0}


def repeated(function, count: int) -> float:
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < BRIEF:
        function()
        calls += 1
    return calls * count / elapsed


def main() -> None:
    headings = "`learn`", "`learn_many`", "POST", "WebSocket", "client `learn`", "client `learn_many`", "CLI, s"
    load.SECONDS = BRIEF
    with product() as server, Client(server.url) as client:
        for k in SIZES:
            row = table(f"Every algorithm at k = {k}, transitions a second", "algorithm", "settings", *headings)
            data = dense(400_000 // k, k)
            one = [column[0] for column in data.values()]
            bodies = [json.dumps(t).encode() for t in as_objects({name: c[:64] for name, c in data.items()})]
            for algorithm, label, given in variants():
                settings, name = (
                    {"algorithm": algorithm, "features": k, "gamma": 0.9, **given},
                    f"{algorithm}-{label}-{k}",
                )
                learner, session = Learner(**settings), client.session(name, **settings)
                for each in (learner, session):  # past the early rebuilds, which come thick and fast
                    each.learn_many(**data)
                with load.open_socket(server.port, name) as connection:
                    ahead = load.ahead(connection, cycle([load.frame(body) for body in bodies], 64), 64, 4)
                posted = load.posts(server.port, [load.request(name, body) for body in bodies])
                count = len(data["reward"])
                rates = (
                    repeated(partial(learner.learn, *one), 1),
                    repeated(partial(learner.learn_many, **data), count),
                    posted.answered / posted.seconds,
                    ahead.answered / ahead.seconds,
                    repeated(partial(session.learn, *one), 1),
                    repeated(partial(session.learn_many, **data), count),
                )
                command = [*TDSERVE, "weights", name, "--url", server.url]
                reading = seconds(subprocess.run, command, capture_output=True, check=True)
                row(algorithm, label, *map(rate, rates), f"{reading:.2f}")
                session.delete()
