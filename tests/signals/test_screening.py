"""Damage leaves the later error near the clean signal's, and what is real is kept."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import lfilter

from tests.signals.common import clock, later_error, learner_for, meter, noise, plant, predictions, share, smoothed

ROWS = np.arange(3000)
SIGNALS = {"plant": plant(), "meter": meter()}


@cache
def clean_predictions(name):
    return predictions(SIGNALS[name], clock(3000))


def counts(values, times=None):
    values = values.reshape(len(values), -1)
    learner = learner_for(values)
    learner.observe_many(values, time=times)
    return tuple(learner.describe()["diagnostics"][name] for name in ("set_aside", "jumps", "holes"))


def glitches(values):
    random = np.random.default_rng(1)
    sizes = random.choice([-1, 1], values.shape) * random.uniform(30, 300, values.shape) * values.std(axis=0)
    return values + sizes * (random.random(values.shape) < 0.01)


def with_rows(rows, reading):
    return lambda values: np.where(rows[:, None], reading, values)


DAMAGE = {
    "glitches": glitches,
    "glitches to one side": with_rows(noise(3000, seed=3) > 1.9, 1e7),
    "a glitch first": with_rows(ROWS == 0, 1e7),
    "a glitch fourth": with_rows(ROWS == 3, 1e7),
    "a huge glitch": with_rows(ROWS == 600, 1e30),
    "runs of missing readings": with_rows(ROWS % 700 > 660, np.nan),
    "runs of an unlisted code": with_rows(ROWS % 700 > 660, -8e7),
    "zeros while it warms up": with_rows(ROWS < 30, 0),
    "a drop to zero": with_rows(ROWS // 30 == 30, 0),
}


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_bad_readings_hardly_raise_the_later_error(name, damage):
    target, damaged = SIGNALS[name][:, 0], damage(SIGNALS[name])
    sound = damaged[:, 0] == target
    error = later_error(predictions(damaged, clock(3000)), target, rows=sound)
    allowed = 1.2 if (~sound).mean() > 0.05 else 1.1  # what happened during a long run is lost for good
    assert error < allowed * later_error(clean_predictions(name), target, rows=sound)


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize("row", [800, 2000])
def test_a_reset_hardly_raises_the_later_error(name, row):
    values = SIGNALS[name].copy()
    values[row:, 0] -= 400_000
    unshifted = predictions(values, clock(3000)) + 400_000 * (row <= ROWS)
    clean = later_error(clean_predictions(name), SIGNALS[name][:, 0])
    assert later_error(unshifted, SIGNALS[name][:, 0], rows=row != ROWS) < 1.1 * clean
    assert counts(values) == (0, 1, 0)


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize("row", [800, 2000])
def test_a_hole_hardly_raises_the_later_error(name, row):
    kept, target = (row > ROWS) | (row + 288 <= ROWS), SIGNALS[name][:, 0]
    predicted = np.full(3000, np.nan)
    predicted[kept] = predictions(SIGNALS[name][kept], clock(3000)[kept])
    assert later_error(predicted, target) < 1.1 * later_error(clean_predictions(name), target, rows=kept)
    assert counts(SIGNALS[name][kept], clock(3000)[kept]) == (0, 0, 1)


@pytest.mark.parametrize("code", [-200, 999, -9999, np.float32(99.9), 9.9e37])
def test_a_code_is_a_missing_reading(code):
    rows = (ROWS[:600] % 150 > 130) | (ROWS[:600] < 5)
    assert_array_equal(*(predictions(with_rows(rows, cell)(plant(600))) for cell in (float(code), np.nan)))


def test_a_signal_may_pass_through_a_code_or_stay_there():
    assert counts(np.r_[1020 - ROWS[:40], 981 + ROWS[:40]].astype(float)) == (0, 0, 0)
    assert predictions(np.minimum(80.0 + ROWS[:200], 99))[-1] == pytest.approx(99, abs=0.01)


def test_a_glitch_is_not_predicted_from():
    values = plant(500)
    values[-1, 0] = 500
    assert predictions(values)[-1] == pytest.approx(predictions(plant(500))[-1], abs=1)
    assert counts(values) == (1, 0, 0)


def hammer_blows():
    strikes = np.zeros(3000)
    strikes[[500, 1100, 1800, 2400]] = 200, 140, 260, 400
    force = np.convolve(strikes, np.sin(np.arange(1, 6) * np.pi / 6))[:3000]
    return np.column_stack([lfilter([0, 0.1], [1, -1.6, 0.93], force), force]) + 0.05 * noise(3000, 2)


AMOUNTS = np.random.default_rng(0).gamma(0.7, 3, 3000).round(1)
REAL = {
    "rain": (smoothed(noise(3000), 0.8) > 2.6) * AMOUNTS,
    "showers of one row": (noise(3000) > 2) * AMOUNTS,
    "hammer blows": hammer_blows(),
}


@pytest.mark.parametrize("values", REAL.values(), ids=REAL)
def test_real_spikes_are_kept(values):
    assert counts(values) == (0, 0, 0)
    assert share(values) < 0.45


def test_the_ringing_after_a_rare_blow_is_predicted():
    assert share(hammer_blows(), horizon=1) < 0.03


def test_jumps_that_become_a_habit_are_learned():
    kettle = 100 + 5 * noise(3000) + 2000 * np.convolve(noise(3000, seed=1) > 2.3, np.ones(3))[:3000]
    assert counts(kettle)[1] <= 6
    assert share(kettle) < 0.45


@pytest.mark.parametrize(
    "times",
    [
        np.random.default_rng(0).exponential(60, 2000).cumsum(),
        86_400.0 * ROWS[ROWS % 7 < 5][:2000],
        ROWS[:2000] // 10,
        np.where(ROWS[:2000] % 50 == 0, ROWS[:2000], np.nan),
    ],
    ids=["random arrivals", "working days", "whole seconds", "few times"],
)
def test_uneven_times_are_no_holes(times):
    assert counts(plant(2000), times) == (0, 0, 0)


def test_shifts_that_all_go_one_way_never_become_a_habit():
    values = plant()
    values[:, 0] -= 100 * (ROWS // 300)
    assert counts(values) == (0, 9, 0)


@pytest.mark.parametrize("values", [meter(), smoothed(noise(3000, 1), 0.5)], ids=["meter", "noise"])
def test_faults_of_two_like_readings_leave_the_slow_averages_whole(values):
    target, sound = values[:, 0], ROWS % 450 < 448
    damaged = np.where(sound, target, target + 50 * target.std())
    error, clean = (later_error(predictions(each, clock(3000), 50), target, 50, sound) for each in (damaged, target))
    assert error < 1.1 * clean


def test_a_meter_s_garbled_readings_are_no_burst():
    values = meter(1000)
    values[600:604, 0] = 3e6, 12, 8e6, 7e4
    assert counts(values) == (4, 0, 0)


def test_long_outages_do_not_flatten_a_cycle():
    target, sound = 3 * np.sin(ROWS * np.pi / 72) + 0.2 * noise(3000), ROWS % 700 <= 660
    damaged = np.where(sound, target, np.nan)
    error, clean = (later_error(predictions(each, clock(3000), 50), target, 50, sound) for each in (damaged, target))
    assert error < 1.5 * clean


def test_a_wild_glitch_does_not_slow_the_following_of_a_plausible_step():
    values = 10 * np.sin(ROWS[:600] / 50)
    values[300], values[-1] = 1000, 5
    assert predictions(values, horizon=1)[-1] == pytest.approx(5, abs=0.5)


def test_heavy_tailed_rain_is_hardly_ever_set_aside():
    wet, amounts = smoothed(noise(600, 30), 0.8) > 0.4, np.exp(1.2 * noise(600, 30, seed=1)).round(1)
    assert sum(counts(rain)[0] for rain in (wet * amounts).T) <= 2


def test_a_shift_of_nine_deviations_in_white_noise_is_a_jump():
    assert counts(noise(1000) + 9 * (ROWS[:1000] >= 800)) == (0, 1, 0)


def test_a_habit_of_small_steps_does_not_excuse_large_shifts():
    load = 100 * (ROWS % 144 > 80) + noise(3000)
    assert counts(load - 5000 * (ROWS // 1000))[1] == counts(load)[1] + 2


def test_an_early_hole_leaves_a_meter_s_far_predictions_sound():
    target = SIGNALS["meter"][:, 0]
    times = clock(3000) + 86_400 * (ROWS >= 600)
    error, clean = (later_error(predictions(target, each, 50), target, 50) for each in (times, clock(3000)))
    assert error < 1.1 * clean


def test_a_hole_does_not_count_as_a_week_seen():
    learner = learner_for(plant(400))
    learner.observe_many(plant(400), time=clock(400) + 63 * 86_400 * (ROWS[:400] > 200))
    kinds = {name.split()[0] for name in learner.weights(prediction="s0@10").names}
    assert kinds & {"day", "week"} == {"day"}


def test_a_hole_is_seen_after_a_clock_that_was_unset_at_first():
    assert counts(plant(200), np.r_[0, clock(199)] + 86_400 * (ROWS[:200] > 100)) == (0, 0, 1)


def test_a_shift_in_a_hole_is_noticed_though_its_first_reading_looks_usual():
    clean, after = noise(3000), ROWS >= 800
    clean[800] = -2.5
    shifted = predictions(clean + 5 * after, clock(3000) + 86_400 * after) - 5 * after
    assert later_error(shifted, clean) < 1.1 * later_error(predictions(clean, clock(3000)), clean)


@pytest.mark.parametrize("pulse", [[1], [1, 0.4]])
def test_short_blows_are_real_once_one_has_made_another_signal_ring(pulse):
    strikes = np.zeros(3000)
    strikes[200::400] = 200, 140, 260, 400, 90, 300, 180
    force = np.convolve(strikes, pulse)[:3000]
    values = np.column_stack([lfilter([0, 0.1], [1, -1.3, 0.93], force), force]) + 0.05 * noise(3000, 2)
    assert counts(values) == (len(pulse), 0, 0)
    assert share(values, horizon=1) < 0.2


def test_a_meter_is_learned_through_long_outages():
    target, sound = meter(4000)[:, 0], np.arange(4000) % 700 <= 660
    damaged = np.where(sound, target, np.nan)
    error, clean = (later_error(predictions(each, clock(4000), 80), target, 80, sound) for each in (damaged, target))
    assert error < 1.5 * clean


def test_two_early_glitches_in_a_row_do_not_blind_the_screen():
    values = noise(600)
    values[[20, 21, 300, 400]] += 100
    assert counts(values)[0] == 2
