"""Predictions ignore units, beat persistence where that is possible and match it elsewhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tdserve.learning.signals import state
from tests.signals.common import clock, later_error, meter, noise, plant, predictions, share, smoothed


@pytest.mark.parametrize("horizon", [1, 10, 50])
def test_the_error_comes_near_that_of_the_exact_prediction(horizon):
    signal, gamma = smoothed(noise(8000), 0.8), 1 - 1 / horizon
    exact = signal * (1 - gamma) * 0.8 / (1 - gamma * 0.8)
    assert later_error(predictions(signal, None, horizon), signal, horizon) < 1.05 * later_error(exact, signal, horizon)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1.8, 32), (-1e6, 1e10)])
def test_units_and_offsets_change_nothing(scale, offset):
    values = plant(600)
    converted = values * [scale, 1e-3] + [offset, 273]
    assert_allclose((predictions(converted, clock(600)) - offset) / scale, predictions(values, clock(600)), atol=1e-4)


def test_a_weekly_pattern_is_learned_from_the_times():
    hours = np.arange(3000)
    level = 10 * ((hours // 24 % 7 < 5) & (hours % 24 >= 8) & (hours % 24 < 17)) + 0.3 * noise(3000)
    assert share(level, clock(3000, 3600)) < 0.05
    assert share(level) > 0.2


def test_a_yearly_pattern_is_learned_from_the_times():
    level = 10 * (np.arange(3000) % 365.2425 // 91 == 2) + 0.3 * noise(3000)
    assert share(level, clock(3000, 86_400), 30) < 0.6 * share(level, None, 30)


@pytest.mark.parametrize("most_shared", [300, 0])
def test_a_few_useful_inputs_among_many_do_nearly_as_well_as_alone(monkeypatch, most_shared):
    monkeypatch.setattr(state, "MOST_SHARED_SIGNALS", most_shared)
    values = plant(2000)
    crowded = np.column_stack([values[:, 0], smoothed(noise(2000, 40, seed=2), 0.9), values[:, 1]])
    assert share(crowded) < 1.08 * share(values) < 0.8 * share(values[:, 0])


def test_a_smooth_meter_is_extrapolated_far_ahead():
    assert share(meter(4000), clock(4000), 50) < 0.01


def test_a_signal_that_is_read_every_fifth_row_is_learned():
    values = meter()
    sampled = np.where(np.arange(3000)[:, None] % 5 == 0, values, np.nan)
    assert later_error(predictions(sampled), values[:, 0]) < 0.1 * later_error(values[:, 0], values[:, 0])


WALK = noise(3000).cumsum()
UNPREDICTABLE = {
    "random walk": WALK,
    "short": WALK[:80],
    "unrelated signals": np.column_stack([WALK, noise(3000, 30, seed=1).cumsum(axis=0)]),
    "steps": np.repeat(noise(10), 300),
    "a cycle that stops": np.concatenate([30 * np.sin(np.arange(1400) * np.pi / 24), WALK[:1600]]),
}


@pytest.mark.parametrize("values", UNPREDICTABLE.values(), ids=UNPREDICTABLE)
def test_what_cannot_be_predicted_costs_little_more_than_persistence(values):
    assert share(values, clock(len(values), 1800)) < 1.1
