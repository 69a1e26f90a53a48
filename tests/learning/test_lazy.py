"""A sparse row costs only its non-zeros, and gives what the dense one gives."""

import numpy as np
import pytest

from tests.learning.common import as_sparse, assert_close, assert_same, each, new, part, theta, trained, transitions

LAZY = [
    {"algorithm": "tdc-ist", "alpha": 0.05, "eta": 0.001},
    {"algorithm": "tdc-ist", "eta": 0.001},
    {"algorithm": "tdc-ist"},
    {"algorithm": "l1td", "alpha": {"initial": 0.1, "offset": 100, "power": 0.5}, "eta": 0.001},
    {"algorithm": "gtd-ist", "alpha": 0.2, "beta": 0.05, "eta": 1e-7},
    {"algorithm": "gtd", "alpha": 0.05, "beta": 1.0},
    {"algorithm": "gtd", "alpha": 0.01, "beta": 1.5},
    {"algorithm": "gtd"},
    {"algorithm": "tdrc", "alpha": 0.05, "beta": 0.2, "w_decay": 4.0},
    {"algorithm": "tdrc", "trace_decay": 0.9},
    {"algorithm": "tdrc", "w_decay": "auto"},
    {"algorithm": "tdc-rda", "eta": 0.001, "w_decay": 1.0},
    {"algorithm": "tdc-rda", "w_decay": "auto"},
    {"algorithm": "etd", "trace_decay": 0.5},
    {"algorithm": "true-online-td", "alpha": 0.05, "trace_decay": 0.9},
]


def uneven(count, features, active):
    """The first two features come often, and the others rarely."""
    density = np.where(np.arange(features) < 2, 0.5, active / features)
    return transitions(3, count, features, density)


@pytest.fixture(scope="module")
def wide():
    return uneven(1500, 2500, 5)


@pytest.fixture(scope="module")
def long():
    """It passes the settling of every penalty at 65,536 steps, and one feature sits out most of it."""
    data = uneven(70_000, 24, 1)
    data["phi"][500:69_000, -1] = data["phi_next"][499:68_999, -1] = 0
    return data


@each(LAZY)
@pytest.mark.parametrize("shape", ["wide", "long"])
def test_lazy_updates_equal_dense_ones(settings, shape, request):
    data = request.getfixturevalue(shape)
    dense, lazy, rows = trained(settings, data), new(settings, features=data["phi"].shape[1]), as_sparse(data)
    for start, stop in (0, 1), (1, 700), (700, 703), (703, None):
        lazy.learn_many(**part(rows, start, stop))
    assert theta(dense).any()
    assert_same(lazy, dense)


def test_a_weight_that_is_never_touched_still_shrinks():
    learner = new({"algorithm": "l1td", "alpha": 0.01, "eta": 0.001, "theta0": [0, 1, -0.5]}, features=3)
    rows = {"indptr": np.arange(70_001), "indices": np.zeros(70_000, int)}
    learner.learn_many(phi=rows, reward=np.zeros(70_000), phi_next=rows)
    assert_close(theta(learner), [0, 0.3, 0])


@each([{"algorithm": "lstd"}, {"algorithm": "lstd", "trace_decay": 0.8}])
def test_a_matrix_product_adds_what_single_steps_add(settings):
    """Past 32 features, the solves behind the replies are further apart, and still do not depend on the batches."""
    data = transitions(6, 400, 40, np.where(np.arange(401)[:, None] % 20 < 5, 0.04, 0.9))
    whole, single = new(settings, features=40), new(settings, features=40)
    values = whole.predict_and_learn(**data)
    assert_close([single.learn(**{name: c[row] for name, c in data.items()}).value for row in range(400)], values)
    assert_same(single, whole)


@each([{"algorithm": "lstd", "trace_decay": 0.5}, {"algorithm": "td-ist", "eta": 0.01}])
def test_sums_of_sparse_and_dense_rows_equal_their_definitions(settings):
    """Few non-zeros are added entry by entry, and many in blocks."""
    data = transitions(4, 203, 40, np.where(np.arange(204)[:, None] % 20 < 10, 0.04, 0.9))
    discounts = data["gamma"] * ~data["terminated"]
    d = data["phi"] - discounts[:, None] * data["phi_next"]
    traces, kept = [], 0
    for phi, rho, discount, cut in zip(data["phi"], data["rho"], discounts, data["truncated"], strict=True):
        traces.append(rho * (kept + phi))
        kept = traces[-1] * discount * settings.get("trace_decay", 0) * (not cut)
    state = trained(settings, as_sparse(data)).state()
    assert_close(state["a"], np.transpose(traces) @ d)
    assert_close(state["b"], data["reward"] @ traces)
    if settings["algorithm"] == "td-ist":
        assert_close(state["c"], data["phi"].T @ data["phi"])
        assert_close(state["h"], (d.T * data["rho"]) @ d)
