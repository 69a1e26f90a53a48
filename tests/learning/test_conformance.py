"""What every algorithm must do, in each of its variants."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from tdserve import Learner, TdserveError
from tdserve.learning.algorithms.base import Carry
from tdserve.learning.algorithms.registry import METHODS
from tdserve_client import inputs
from tdserve_client.batch import NO_INDICES, NO_VALUES
from tests.learning.common import (
    FEATURES,
    VARIANTS,
    as_sparse,
    assert_close,
    assert_same,
    each,
    new,
    part,
    theta,
    trained,
    transitions,
)

DATA = transitions()
PLAIN = list({variant["algorithm"]: variant for variant in reversed(VARIANTS)}.values())  # each method once
NEVER_ENDS = {"terminated": np.zeros(300, bool), "truncated": np.zeros(300, bool)}


def takes(settings, name):
    return name in METHODS[settings["algorithm"]].defaults


def algorithm_of(learner):
    return learner._model.settings.groups[0].algorithm


def scattered(rows, seed):
    """As CSR in which each entry comes as two halves, in any order, beside some explicit zeros."""
    random = np.random.default_rng(seed)
    indices = [
        random.permutation(np.flatnonzero((row != 0) | (random.random(len(row)) < 0.2)).repeat(2)) for row in rows
    ]
    return {
        "indptr": np.cumsum([0, *map(len, indices)]),
        "indices": np.concatenate(indices),
        "values": np.concatenate([row[chosen] / 2 for row, chosen in zip(rows, indices, strict=True)]),
    }


@each(VARIANTS)
def test_it_learns(settings):
    """The rewards are 3 phi[0] - 2 phi[1]."""
    weights = theta(trained(settings, transitions(count=2000)))
    start = settings.get("theta0", np.zeros(FEATURES))
    assert weights[0] > start[0] + 0.005
    assert weights[1] < 0


@each(VARIANTS)
def test_sparse_rows_with_repeats_in_any_order_equal_dense_ones(settings):
    learner = new(settings)
    learner.learn_many(**{**DATA, "phi": scattered(DATA["phi"], 1), "phi_next": scattered(DATA["phi_next"], 2)})
    assert_same(learner, trained(settings, DATA))


@each(VARIANTS)
def test_it_keeps_the_arrays_that_it_declares_and_leaves_its_input_alone(settings):
    frozen = transitions(count=60)
    for column in frozen.values():
        column.flags.writeable = False
    learner = trained(settings, frozen)
    assert all(np.array_equal(column, frozen[name]) for name, column in transitions(count=60).items())
    specs, state = algorithm_of(learner).arrays, learner._model.states[learner._model.settings.groups[0].learner]
    assert state.keys() == specs.keys()
    assert all(specs[name].allows(array.shape) and array.dtype == specs[name].dtype for name, array in state.items())


@each(PLAIN)
def test_it_has_standard_errors_if_it_says_so(settings):
    learner = trained(settings, DATA)
    if METHODS[settings["algorithm"]].has_stderr:
        errors = learner.predict(DATA["phi"][:20] + 0.1, stderr=True)[1]
        assert ((errors > 0) & (errors < 1)).all()
    else:
        with pytest.raises(TdserveError, match="no standard errors"):
            learner.predict(DATA["phi"][0], stderr=True)


@each([variant for variant in PLAIN if METHODS[variant["algorithm"]].keeps_matrix])
def test_a_matrix_method_allocates_no_more_than_it_declares(settings):
    data = transitions(count=12, features=150)
    learner = trained(settings, data)
    algorithm, state = algorithm_of(learner), learner._model.states[learner._model.settings.groups[0].learner]
    batch = inputs.transitions(learner._model.settings.spec, **data)
    carry = Carry(np.zeros(algorithm.carry_scalars), NO_INDICES, NO_VALUES)
    tracemalloc.start()
    try:
        with np.errstate(all="ignore"):
            algorithm.update(state, batch, 32, carry, np.empty((12, 2)))  # past a rebuild
            algorithm.solve(state, 44)
        assert tracemalloc.get_traced_memory()[1] <= algorithm.workspace_bytes + 2**16  # beside a few vectors
    finally:
        tracemalloc.stop()


@each(VARIANTS)
def test_splitting_and_reading_change_nothing(settings):
    whole, split = new(settings), new(settings)
    values = whole.predict_and_learn(**DATA)
    for row in range(12):
        reply = split.learn(**{name: column[row] for name, column in DATA.items()})
        assert_close(reply.value, values[row])
    cuts = [12, 20, 21, 90, 255, 257, 300]
    for number, (start, stop) in enumerate(pairwise(cuts)):
        split.weights(top=2), split.state(), split.describe(), split.history(), split.predict(DATA["phi"][:3])
        piece = part(DATA, start, stop)
        assert_close(split.predict_and_learn(**(as_sparse(piece) if number % 2 else piece)), values[start:stop])
    assert_same(split, whole)
    diagnostics = split.describe()["diagnostics"]
    for name, expected in whole.describe()["diagnostics"].items():
        assert diagnostics[name] == pytest.approx(expected), name


@each(VARIANTS)
def test_a_snapshot_in_mid_episode_goes_on_the_same(settings, tmp_path):
    data = {**DATA, **NEVER_ENDS, "rho": DATA["rho"].clip(0.5, 1.2)}
    trained(settings, part(data, 0, 157)).save(tmp_path / "saved.npz")
    loaded = Learner.load(tmp_path / "saved.npz")
    loaded.learn_many(**part(data, 157))
    assert_same(loaded, trained(settings, data))


@each(VARIANTS)
def test_another_stream_leaves_this_ones_trace_alone(settings):
    """Episodes of one transition need no stream of their own, unless they cut into an episode."""
    guest = {**transitions(1, 1), "terminated": np.ones(1, bool)}
    data = {**DATA, **NEVER_ENDS, "rho": np.ones(300)}
    apart, named, cut_in = new(settings), new(settings), new(settings)
    for learner, host, visitor in (apart, "default", "guest"), (named, "a", "default"), (cut_in, "a", "a"):
        learner.learn_many(**part(data, 0, 150), stream=host)
        learner.learn_many(**guest, stream=visitor)
        learner.learn_many(**part(data, 150), stream=host)
    assert_same(named, apart)
    has_memory = "trace_decay" in settings or settings["algorithm"] == "etd"
    if has_memory or apart.config.get("trace_decay") == 0 or not takes(settings, "trace_decay"):  # else it picks one
        assert (np.abs(theta(cut_in) - theta(apart)).max() > 1e-10) == has_memory


@each([{"algorithm": "lstd", "trace_decay": 0.8}, {"algorithm": "lstd", "trace_decay": 0.8, "ridge": 1.0}])
def test_interleaved_streams_equal_one_after_another(settings):
    runs = {name: transitions(seed, 100) for seed, name in enumerate("abc")}
    interleaved, in_turn = new(settings), new(settings)
    for start in range(0, 100, 7):
        for name, run in runs.items():
            interleaved.learn_many(**part(run, start, start + 7), stream=name)
    for name, run in runs.items():
        in_turn.learn_many(**run, stream=name)
    assert_close(theta(interleaved), theta(in_turn))


@each(VARIANTS)
def test_a_refused_batch_leaves_everything_as_it_was(settings):
    learner = trained(settings, part(DATA, 0, 100))
    before = learner.describe(), learner.history()
    for field, form in ("phi", dict), ("phi", as_sparse), ("reward", dict), ("rho", dict):
        spoilt = transitions(1)
        spoilt[field][-1] = np.nan
        with pytest.raises(TdserveError) as refusal:
            learner.learn_many(**form(spoilt))
        assert refusal.value.status == 422
        assert (learner.describe(), learner.history()) == before
    learner.learn_many(**part(DATA, 100))
    assert_same(learner, trained(settings, DATA))


@each([variant for variant in VARIANTS if "alpha" in variant and not takes(variant, "safeguard")])
@pytest.mark.parametrize("form", [dict, as_sparse])
def test_a_diverging_batch_leaves_everything_as_it_was(settings, form):
    learner = trained(settings, part(DATA, 0, 100))
    before = learner.describe(), learner.history()
    wild = transitions(1, 400)
    wild["phi"][300:] *= 1e40
    with pytest.raises(TdserveError) as refusal:
        learner.learn_many(**form(wild))
    assert (refusal.value.status, refusal.value.code) == (409, "diverged")
    assert (learner.describe(), learner.history()) == before
    learner.learn_many(**part(DATA, 100))
    assert_same(learner, trained(settings, DATA))


@each(VARIANTS)
def test_after_a_reset_it_is_new(settings):
    learner = trained(settings, {**transitions(1), **NEVER_ENDS})
    learner.weights()
    learner.reset()
    assert learner.describe() == new(settings).describe()
    learner.learn_many(**DATA)
    assert_same(learner, trained(settings, DATA))


@each([variant for variant in VARIANTS if takes(variant, "alpha") or takes(variant, "eta")])
def test_an_update_to_the_same_settings_changes_nothing(settings):
    learner = trained(settings, as_sparse(part(DATA, 0, 100)))
    learner.update(**{name: value for name, value in learner.config.items() if name in ("alpha", "beta", "eta")})
    learner.learn_many(**part(DATA, 100))
    assert_same(learner, trained(settings, DATA))


@each([variant for variant in VARIANTS if takes(variant, "alpha") and variant["algorithm"] != "true-online-td"])
def test_updates_keep_the_weights_and_apply_from_the_next_transition(settings):
    changes = [{"alpha": 0.003}, {"alpha": "auto"}]
    if takes(settings, "eta"):
        changes += [{"eta": 0.02}, {"eta": "auto"}, {"eta": 0.0}]
    dense, lazy, unchanged = (trained(settings, DATA) for _ in range(3))
    for number, change in enumerate(changes):
        before, piece = theta(lazy), transitions(number + 1, 6, density=0.3)
        for learner, form in (dense, dict), (lazy, as_sparse):
            learner.update(**change)
            assert learner.config.items() >= change.items()
            assert_close(theta(learner), before)
            learner.learn_many(**form(piece))
        unchanged.learn_many(**piece)
        assert_same(lazy, dense)
    assert np.abs(theta(dense) - theta(unchanged)).max() > 1e-7


@each([{"algorithm": "td-ist", "refit": False}, {"algorithm": "lars-td"}])
def test_a_new_eta_applies_to_all_the_data_of_a_solved_method(settings):
    learner = trained(settings, DATA, eta=0.3)
    assert learner.weights().nonzero < 3
    learner.update(eta=0.001)
    assert_close(theta(learner), theta(trained(settings, DATA, eta=0.001)))


def _with_rows(change, count=300):
    data = transitions(2, count)
    return {**data, "phi": change(data["phi"]), "phi_next": change(data["phi_next"])}


AWKWARD = {
    "singular features": _with_rows(lambda rows: rows[:, :2] @ [[1, 0, 1, 1, 0, -1], [0, 1, 0, 1, 0, 0]]),
    "constant features": _with_rows(np.ones_like),
    "all-zero rows": _with_rows(np.zeros_like),
    "some zero rows": _with_rows(lambda rows: rows * (rows[:, :1] > 0)),
    "a single transition": {**part(DATA, 0, 1), "rho": np.ones(1)},
    "fewer transitions than features": part(DATA, 0, 4),
    "tied correlations": {"phi": np.eye(6)[list(range(6)) * 5], "reward": np.ones(30), "phi_next": np.zeros((30, 6))},
    "nothing to learn from": {**DATA, "rho": np.zeros(300)},
    "no reward": {**DATA, "reward": np.zeros(300)},
    "no discount and no change": {
        "phi": np.ones((30, 6)),
        "reward": np.ones(30),
        "phi_next": np.ones((30, 6)),
        "gamma": 1,
    },
}


@each(VARIANTS)
def test_awkward_data_gives_finite_weights(settings):
    for name, columns in AWKWARD.items():
        learner = trained(settings, columns)
        assert all(np.isfinite(array).all() for array in learner.state().values()), name


def _is_unitless(variant):
    return (
        all(variant.get(name, "auto") == "auto" for name in ("alpha", "eta", "ridge"))
        and variant["algorithm"] != "ilstd"
    )


@each(list(filter(_is_unitless, VARIANTS)))
def test_the_defaults_do_not_depend_on_units(settings):
    scales, data = 10.0 ** np.array([-3, 3, 0, -1, 2, 1]), transitions(count=1000)
    scaled = {
        **data,
        "phi": data["phi"] * scales,
        "phi_next": data["phi_next"] * scales,
        "reward": data["reward"] * 1e6,
    }
    start = {"theta0": 1e6 * np.array(settings["theta0"]) / scales} if "theta0" in settings else {}
    is_single = takes(settings, "buffer_mib")  # a buffer holds rows as float32
    found = theta(trained(settings, scaled, **start)) * scales / 1e6
    assert_close(found, theta(trained(settings, data)), 1e-6 if is_single else 1e-9)
