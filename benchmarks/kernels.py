"""`Learner` beside NumPy, and beside the limits of this machine."""

from functools import partial

import numba
import numpy as np

from benchmarks import baseline
from benchmarks.common import GIVEN, TDC_IST, dense, interleaved, rate, seconds, table, verdict
from tdserve import Learner

LITERAL_NTD = {"algorithm": "ntd", "gamma": 0.9, "alpha": 0.001, "beta": 0.001, "safeguard": False}
FAST = {"reassoc", "contract"}


class NumpyNtd:
    """The paper's recursion, a step at a time."""

    def __init__(self, features: int) -> None:
        self.theta, self.inverse = np.zeros(features), -np.eye(features)

    def learn(self, phi: np.ndarray, reward: float, phi_next: np.ndarray, rho: float) -> None:
        alpha, beta, d = LITERAL_NTD["alpha"], LITERAL_NTD["beta"], phi - LITERAL_NTD["gamma"] * phi_next
        u = rho * (self.inverse @ phi)
        self.theta -= alpha * (reward - self.theta @ d) * u
        self.inverse += np.outer(beta / (1 - beta - beta * (d @ u)) * u, d @ self.inverse)
        self.inverse /= 1 - beta


def step_rate(learner: object, data: dict[str, np.ndarray], count: int) -> float:
    transitions = list(zip(data["phi"][:count], data["reward"].tolist(), data["phi_next"], strict=False))
    return len(transitions) / seconds(lambda: [learner.learn(*transition, 1.0) for transition in transitions])


def our_rate(settings: dict[str, object], data: dict[str, np.ndarray]) -> float:
    learner = Learner(features=data["phi"].shape[1], **settings)
    return len(data["reward"]) / seconds(learner.learn_many, **data)


@numba.njit(fastmath=FAST)
def _read(x: np.ndarray, y: np.ndarray, passes: int) -> float:
    total = 0.0
    for _ in range(passes):
        for j in range(len(x)):
            total += x[j] * y[j]
    return total


@numba.njit(fastmath=FAST)
def _multiply_add(x: np.ndarray, passes: int) -> None:
    for _ in range(passes):
        for j in range(len(x)):
            y = x[j]
            for _ in range(16):
                y = y * 0.999 + 0.001
            x[j] = y


def read_limit(nbytes: int) -> float:
    """Bytes a second at which one core reads so many again and again."""
    x, passes = np.ones((2, nbytes // 16)), 2**28 // nbytes + 1
    return x.nbytes * passes / seconds(_read, x[0], x[1], passes)


def multiply_add_limit() -> float:
    return 16 * 1024 * 20_000 / seconds(_multiply_add, np.ones(1024), 20_000)


def against_numpy() -> None:
    row = table("In-process, transitions a second", "algorithm", "k", "`learn_many`", "per-step NumPy", "ratio")
    cases = [("tdc-ist", TDC_IST, k, target) for k, target in ((20, 80), (300, 20), (3000, None))]
    cases += [("ntd", {"algorithm": "ntd", "gamma": 0.9}, 200, 3), ("ntd, literal", LITERAL_NTD, 200, 3)]
    for label, settings, k, target in cases:
        is_ntd = label.startswith("ntd")
        data = dense(20_000 if is_ntd else 2**22 // k, k)
        peer = NumpyNtd(k) if is_ntd else baseline.TdcIst(baseline.Settings(features=k, **GIVEN))
        ours, theirs = interleaved(partial(our_rate, settings, data), partial(step_rate, peer, data, 5000))
        shown = verdict(ours / theirs, least=target) if target else f"{ours / theirs:.3g}x"
        row(label, k, rate(ours), rate(theirs), shown)


def one_at_a_time() -> None:
    row = table("`Learner.learn` with tdc-ist, transitions a second", "k", "`learn`", "per-step NumPy", "ratio")
    for k in (20, 300):
        data = dense(5000, k)
        learners = Learner(features=k, **TDC_IST), baseline.TdcIst(baseline.Settings(features=k, **GIVEN))
        ours, theirs = interleaved(*(partial(step_rate, learner, data, 5000) for learner in learners))
        row(k, rate(ours), rate(theirs), verdict(ours / theirs, least=2))


def one_shot(phi: np.ndarray, reward: np.ndarray, phi_next: np.ndarray) -> np.ndarray:
    return np.linalg.solve(phi.T @ (phi - 0.9 * phi_next) + 0.01 * np.eye(phi.shape[1]), reward @ phi)


def learn_and_read(algorithm: str, data: dict[str, np.ndarray]) -> float:
    learner = Learner(algorithm=algorithm, features=data["phi"].shape[1], gamma=0.9)
    return seconds(learner.learn_many, **data) + seconds(learner.weights)


def against_one_shot() -> None:
    row = table("`learn_many` and a read, transitions a second", "algorithm", "k", "ours", "one-shot NumPy", "ratio")
    for k, count in ((20, 200_000), (100, 50_000), (300, 20_000), (1000, 10_000)):
        data, floors = dense(count, k), {"lstd": 0.5, "auto": 0.2}
        contenders = (partial(learn_and_read, algorithm, data) for algorithm in floors)
        theirs, *ours = interleaved(partial(seconds, one_shot, **data), *contenders, rounds=3)
        for (algorithm, least), own in zip(floors.items(), ours, strict=True):
            row(algorithm, k, rate(count / own), rate(count / theirs), verdict(theirs / own, least=least))


def against_limits() -> None:
    """A kernel must read its rows and its matrices, and do its multiply-adds. The slower of the two is its limit."""
    row = table("Each kernel's share of one core's limit", "kernel", "k", "rate", "limit", "set by", "share")
    for label, settings, k, count in (
        *(("O(k): tdc-ist", TDC_IST, k, 2**23 // k) for k in (20, 300, 3000)),
        ("O(k): tdc-ist, all auto", {"algorithm": "tdc-ist", "gamma": 0.9}, 300, 2**23 // 300),
        ("sums: lstd", {"algorithm": "lstd", "gamma": 0.9}, 200, 50_000),
        ("recursion: lstd with ridge", {"algorithm": "lstd", "gamma": 0.9, "ridge": 1.0}, 200, 10_000),
        ("recursion: literal ntd", LITERAL_NTD, 200, 10_000),
        ("safeguarded ntd", {"algorithm": "ntd", "gamma": 0.9}, 200, 50_000),
    ):
        # Multiply-adds a transition; then the bytes that it moves, and the size of the whole that they come from.
        matrix = 8 * k * k
        operations, moved, whole = {
            "O(k)": (6 * k, 16 * k, 16 * k * count),
            "sums": (k * k, 2 * matrix / 8, matrix),
            "recursion": (3 * k * k, 3 * matrix, matrix),
        }.get(label.partition(":")[0], (2 * k * k, 1.25 * matrix, 2 * matrix))
        ours, reading, multiplying = interleaved(
            partial(our_rate, settings, dense(count, k)), partial(read_limit, whole), multiply_add_limit, rounds=3
        )
        limit, cause = min(
            (reading / moved, f"memory, {reading / 1e9:.0f} GB/s"),
            (multiplying / operations, f"multiply-adds, {multiplying / 1e9:.0f} G/s"),
        )
        row(label, k, rate(ours), rate(limit), cause, f"{ours / limit:.0%}")


def main() -> None:
    against_numpy()
    one_at_a_time()
    against_one_shot()
    against_limits()
