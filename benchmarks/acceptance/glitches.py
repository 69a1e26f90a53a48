"""Glitches must leave the default's error as it is on clean data, and rare real events must still be learned."""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy import sparse
from scipy.signal import lfilter

from benchmarks.acceptance.common import report
from tdserve import Learner

STEPS, GAMMA, SEEDS, LIMIT = 24_000, 0.9, 5, 1.1
TEMPERATURE, EVENT = 1, 7  # columns of the readings
LAYOUTS = {"k=8": (0, 8), "k=1,108": (1100, 1108), "k=2^24": (1100, 2**24)}  # kinds of product, and features in all


@dataclass(frozen=True)
class Plant:
    """Readings of a plant and the product that it is making, with the true value of each state."""

    readings: np.ndarray
    products: sparse.csr_array  # one-hot, in the columns after the readings'
    reward: np.ndarray
    values: np.ndarray
    terminated: np.ndarray
    only: str | None = None  # "phi" or "phi_next", if the other has the `true` readings
    true: np.ndarray | None = None  # where `readings` has glitches
    indicator: float = 1.0  # as the products of two states are sent

    def rows(self, readings, indicator=1.0):
        if not self.products.shape[1]:
            return readings
        products = self.products.copy()
        products.data[[3, 9000]] = indicator
        return sparse.hstack([sparse.csr_array(readings), products], format="csr")

    def error(self, **settings):
        """At every 10th state, and every one with an event."""
        true = self.rows(self.readings if self.true is None else self.true)
        sent = self.rows(self.readings, self.indicator)
        phi, phi_next = (sent if self.only in (None, side) else true for side in ("phi", "phi_next"))
        learner = Learner(features=true.shape[1], gamma=GAMMA, **settings)
        learner.learn_many(phi[:-1], self.reward, phi_next[1:], terminated=self.terminated)
        has_event = self.readings[:, EVENT] > 1 if self.true is None else False
        asked = np.flatnonzero((np.arange(STEPS + 1) % 10 == 0) | has_event)
        return np.sqrt(np.mean((learner.predict(true[asked]) - self.values[asked]) ** 2)) / self.values.std()


@cache
def plant(seed, layout, ending=0.0, tails=None):
    """A bias, a temperature near 60, five readings in mixed units and a quiet one. `ending` is a step's chance."""
    rng, (kinds, features) = np.random.default_rng(seed), LAYOUTS[layout]
    poles, pay, gamma = rng.uniform(0.5, 0.9, 6), rng.uniform(0.5, 1.5, 6), GAMMA * (1 - ending)
    shocks = rng.standard_t(tails, (6, STEPS + 1)) if tails else rng.normal(size=(6, STEPS + 1))
    x = np.column_stack([lfilter([1], [1, -pole], shock) for pole, shock in zip(poles, shocks, strict=True)])
    readings = np.c_[
        np.ones(STEPS + 1), 60 + x[:, 0], x[:, 1:] * 10 ** rng.uniform(-1, 2, 5), rng.normal(0, 0.01, STEPS + 1)
    ]
    margins, places = rng.normal(size=max(kinds, 1)), np.linspace(0, features - 9, kinds).astype(int)
    made = rng.integers(len(margins), size=STEPS + 1)
    margin = (margins - margins.mean())[made]
    products = sparse.csr_array((STEPS + 1, 0))
    if kinds:
        products = sparse.csr_array((np.ones(STEPS + 1), places[made], np.arange(STEPS + 2)), (STEPS + 1, features - 8))
    reward = (x @ pay + margin + rng.normal(size=STEPS + 1))[:-1]
    return Plant(readings, products, reward, x @ (pay / (1 - gamma * poles)) + margin, rng.random(STEPS) < ending)


def misread(clean, when, value, columns=TEMPERATURE, only=None):
    readings = clean.readings.copy()
    readings[np.asarray(when), columns] = value
    return replace(clean, readings=readings, true=clean.readings, only=only)


def scattered(clean):
    """0.3% of states have one reading replaced by a value of 1e4 to 1e8."""
    rng = np.random.default_rng(0)
    when = np.flatnonzero(rng.random(STEPS) < 0.003)
    values = rng.choice([-1, 1], len(when)) * 10 ** rng.uniform(4, 8, len(when))
    return misread(clean, when, values, rng.integers(EVENT, size=len(when)))


def mispaid(clean, when, value):
    reward = clean.reward.copy()
    reward[when] = value
    return replace(clean, reward=reward)


def with_events(clean, count, pay):
    """The quiet reading is 50 now and then, and pays."""
    when, readings = (
        np.random.default_rng(count).choice(np.arange(500, STEPS), count, replace=False),
        clean.readings.copy(),
    )
    readings[when, EVENT] = 50
    extra = pay / 50 * readings[:, EVENT]
    values = clean.values + extra + pay * count / STEPS * GAMMA / (1 - GAMMA)
    return replace(clean, readings=readings, reward=clean.reward + extra[:-1], values=values)


def with_jackpots(clean, count):
    when = np.random.default_rng(count).choice(STEPS, count, replace=False)
    paid = mispaid(clean, when, clean.reward[when] + 1000)
    return replace(paid, values=clean.values + 1000 * count / STEPS / (1 - GAMMA))


GLITCHES = {
    "850 twice": partial(misread, when=[5000, 17_000], value=850),
    "850 in phi only": partial(misread, when=[9000], value=850, only="phi"),
    "850 in phi_next only": partial(misread, when=[9000], value=850, only="phi_next"),
    "0 now and then": partial(misread, when=range(300, STEPS, 1700), value=0),
    "the first row": partial(misread, when=[0], value=-9999),
    "20 opening rows": partial(misread, when=range(1, 21), value=-9999),
    "burst of 30": partial(misread, when=range(9000, 9030), value=-32768),
    "burst of 300": partial(misread, when=range(9000, 9300), value=-32768),
    "whole rows": partial(misread, when=[700, 9000], value=65535, columns=slice(None)),
    "scattered": scattered,
    "indicators": partial(replace, indicator=65535),
    "reward of 1e6": partial(mispaid, when=9000, value=1e6),
    "third reward": partial(mispaid, when=2, value=-999),
    "-9999 five times": partial(mispaid, when=slice(2000, None, 5000), value=-9999),
    "30 rewards": partial(mispaid, when=slice(9000, 9030), value=-9999),
}
AT_ANY_WIDTH = ("850 twice", "indicators")
EVENTS = {
    "3 events that pay 100": partial(with_events, count=3, pay=100),
    "7 events that pay 10": partial(with_events, count=7, pay=10),
    "24 events that pay 10": partial(with_events, count=24, pay=10),
    "240 events that pay 1": partial(with_events, count=240, pay=1),
    "3 jackpots": partial(with_jackpots, count=3),
}


def judge(title, label, errors, references, reference):
    ratios = np.divide(errors, references)
    measured = f"{np.median(ratios):.2f} of {reference} (worst {ratios.max():.2f})"
    return report(title, label, measured, f"at most {LIMIT}", np.median(ratios) <= LIMIT)


def main():
    for layout, (kinds, features) in LAYOUTS.items():
        is_widest, seeds = features > 2**20, range(3 if kinds else SEEDS)
        plants = [plant(seed, layout) for seed in seeds]
        clean = [each.error() for each in plants]
        for label in AT_ANY_WIDTH if is_widest else GLITCHES:
            if kinds or label != "indicators":
                yield judge(
                    f"glitch, {layout}", label, [GLITCHES[label](each).error() for each in plants], clean, "clean"
                )
        if is_widest:
            continue
        episodic = [plant(seed, layout, ending=0.02) for seed in seeds]
        errors = [mispaid(each, np.flatnonzero(each.terminated)[100], -999).error() for each in episodic]
        yield judge(
            f"glitch, {layout}", "last reward of an episode", errors, [each.error() for each in episodic], "clean"
        )
        real = {label: [add(each) for each in plants] for label, add in EVENTS.items()}
        real["heavy tails"] = [plant(seed, layout, tails=2.5) for seed in seeds]
        for label, problems in real.items():
            errors, references = ([each.error(**given) for each in problems] for given in ({}, {"algorithm": "lstd"}))
            yield judge(f"real, {layout}", label, errors, references, "lstd's")
