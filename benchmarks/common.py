"""What the benchmarks share: data, a server of our own, interleaved timing, and tables."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from tests.servers import Server

ROUNDS = 5
GIVEN = {"gamma": 0.9, "alpha": 0.001, "beta": 0.001, "eta": 0.001}  # the plain service's settings
TDC_IST = {"algorithm": "tdc-ist", **GIVEN}


def dense(count: int, features: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    phi = random.normal(scale=0.3, size=(count + 1, features))
    return {"phi": phi[:-1], "reward": phi[:-1, 0] + random.normal(size=count), "phi_next": phi[1:].copy()}


def sparse(count: int, features: int, active: int = 10) -> dict[str, Any]:
    """Each row's features are drawn from all of them, which no cache can hold for long."""
    random = np.random.default_rng(0)
    indices = random.integers(features, size=(count + 1) * active)
    parts = np.ones(len(indices)), indices, np.arange(0, len(indices) + 1, active)
    phi = scipy.sparse.csr_matrix(parts, shape=(count + 1, features))
    return {"phi": phi[:-1], "reward": random.normal(size=count), "phi_next": phi[1:]}


def as_objects(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Columns as transitions that JSON can hold."""

    def plain(value: Any) -> Any:
        return {"indices": value.indices.tolist()} if scipy.sparse.issparse(value) else value.tolist()

    return [{name: plain(column[n]) for name, column in columns.items()} for n in range(len(columns["reward"]))]


@contextmanager
def product(*options: str) -> Iterator[Server]:
    """A server with the default store. Like the peers, it has a session of its own, by which Linux shares cores out."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "tdserve.db"), *options, preexec_fn=os.setsid) as server,
    ):
        server.folder = Path(folder)
        yield server


def seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def interleaved(*contenders: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """Each one's median, taking turns so that the machine's moods fall on all alike. A first round warms up."""
    results = [[contender() for contender in contenders] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def rate(per_second: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k"), (1, "")):
        if per_second >= size * 0.9995 or size == 1:
            return f"{per_second / size:.3g}{letter}"
    raise AssertionError


def verdict(value: float, *, least: float = -np.inf, most: float = np.inf, unit: str = "x") -> str:
    target = f"at least {least:g}" if least > -np.inf else f"at most {most:g}"
    return f"{value:.3g}{unit} ({target}{'' if least <= value <= most else ': MISSED'})"


def table(title: str, *headings: str) -> Callable[..., None]:
    """Start a Markdown table, and return the function that prints a row."""

    def row(*cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print(f"\n### {title}\n")
    row(*headings)
    row(*["---"] * len(headings))
    return row


def cycle(items: Sequence[bytes], count: int) -> bytes:
    return b"".join(items[n % len(items)] for n in range(count))
