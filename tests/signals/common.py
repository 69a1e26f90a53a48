"""Simulated signals, and how well a session predicts them."""

import numpy as np
from scipy.signal import lfilter

from tdserve import Learner
from tests.replay.logs import outcomes

START = 1_704_067_200.0  # a Monday, at midnight


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def smoothed(values, decay):
    return lfilter([1], [1, -decay], values, axis=0)


def clock(count, seconds=600):
    return START + seconds * np.arange(count, dtype=float)


def plant(count=3000):
    """A temperature, and the supply that drives it three rows later."""
    supply = smoothed(0.5 * noise(count), 0.9)
    temp = smoothed(0.3 * np.r_[0, 0, 0, supply[:-3]] + 0.05 * noise(count, seed=1), 0.9)
    return np.column_stack([temp + 21, supply + 40])


def meter(count=3000):
    use = 10 + 3 * np.sin(np.arange(count) * np.pi / 72) + np.random.default_rng(0).random(count)
    return 400_000 + use.cumsum()[:, None]


def learner_for(values, horizons=(10,)):
    """The first signal is the target."""
    return Learner(signals=[f"s{at}" for at in range(values.shape[1])], targets=["s0"], horizons=horizons)


def predictions(values, times=None, horizon=10):
    values = values.reshape(len(values), -1)
    return learner_for(values, [horizon]).observe_many(values, time=times)[:, 0]


def later_error(predicted, target, horizon=10, rows=True):
    """Over the second half, less the rows whose future the end cuts off."""
    errors = np.where(rows, predicted - outcomes(target, 1 - 1 / horizon), np.nan)
    return np.sqrt(np.nanmean(errors[len(target) // 2 : -min(7 * horizon, len(target) // 4)] ** 2))


def share(values, times=None, horizon=10):
    """The later error as a share of persistence's."""
    target = values.reshape(len(values), -1)[:, 0]
    return later_error(predictions(values, times, horizon), target, horizon) / later_error(target, target, horizon)
