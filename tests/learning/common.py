"""The registry's algorithms in their variants, and seeded transitions to feed them."""

import numpy as np
import pytest
from scipy import sparse

from tdserve import Learner
from tdserve.learning.algorithms.registry import METHODS

FEATURES, GAMMA = 6, 0.9
SCHEDULE = {"initial": 0.02, "offset": 20, "power": 1}
CHANGES = (  # each makes a variant of every algorithm that takes these settings
    {},
    {"alpha": SCHEDULE},
    {"alpha": 0.02, "beta": 0.1, "eta": 0.01},
    {"eta": 0.01},
    {"eta": 0.01, "objective": "msbe", "refit": False},
    {"trace_decay": 0.7},
    {"trace_decay": 0.7, "alpha": SCHEDULE},
    {"trace_decay": 0.7, "ridge": 2.0},
    {"safeguard": False, "ridge": 2.0},
    {"w_decay": "auto"},
    {"updates_per_step": 3},
    {"theta0": [1, -2, 0, 0.5, 0, 3]},
)


def selects(algorithm):
    """Whether it has no penalty unless asked, and then picks its own."""
    return METHODS[algorithm].defaults.get("eta", 0) is None


def _variants():
    for method in METHODS.values():
        needed = {"alpha": 0.02} if method.defaults.get("alpha", "auto") is None else {}
        for change in CHANGES:
            if change.keys() <= method.defaults.keys():
                literal = {"safeguard": False} if "ridge" in change and "safeguard" in method.defaults else {}
                chosen = {"eta": "auto"} if "eta" in change and selects(method.name) else {}
                yield {"algorithm": method.name, **needed, **literal, **change, **chosen}


VARIANTS = list(_variants())


def each(variants):
    """Run a test with each of these as `settings`."""

    def label(settings):
        return " ".join(str(value) if name == "algorithm" else name for name, value in settings.items())

    return pytest.mark.parametrize("settings", variants, ids=label)


def new(settings, **others):
    return Learner(**{"features": FEATURES, "gamma": GAMMA, **settings, **others})


def trained(settings, columns, **others):
    learner = new(settings, features=columns["phi"].shape[1], **others)
    learner.learn_many(**columns)
    return learner


def transitions(seed=0, count=300, features=FEATURES, density=0.6, off_policy=True):
    """One run of episodes, some cut short, with zeros among the features and a discount of its own for each step."""
    random = np.random.default_rng(seed)
    visits = random.normal(0.2, 0.5, (count + 1, features)) * (random.random((count + 1, features)) < density)
    return {
        "phi": visits[:-1].copy(),
        "reward": 3 * visits[:-1, 0] - 2 * visits[:-1, 1] + random.normal(0, 0.1, count),
        "phi_next": visits[1:].copy(),
        "rho": random.choice([0, 0.8, 1, 1.2, 2], count) if off_policy else np.ones(count),
        "terminated": random.random(count) < 0.04,
        "truncated": random.random(count) < 0.02,
        "gamma": random.uniform(0.5, GAMMA, count),
    }


def part(columns, start, stop=None):
    return {name: column[start:stop] for name, column in columns.items()}


def as_sparse(columns):
    return {**columns, "phi": sparse.csr_array(columns["phi"]), "phi_next": sparse.csr_array(columns["phi_next"])}


def differences(columns):
    """phi - g phi_next for each transition."""
    return columns["phi"] - (columns["gamma"] * ~columns["terminated"])[:, None] * columns["phi_next"]


def theta(learner):
    return learner.weights().to_dense()


def assert_close(actual, expected, tolerance=1e-9):
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_same(learner, expected):
    """Every array of the state, and the weights that replies use, agree to within rounding."""
    state, wanted = learner.state(), expected.state()
    assert state.keys() == wanted.keys()
    for name in wanted:
        assert_close(state[name], wanted[name])
    row = np.ones(len(wanted["theta"]))
    assert_close(learner.predict(row, fresh=False), expected.predict(row, fresh=False))
