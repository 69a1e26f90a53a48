"""What the cluster's tests send, and what must come of it."""

import numpy as np

from tdserve import Learner

TOKEN = "cluster-secret"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}

# One of each kind of state: vectors with a step schedule, a trace, and a matrix.
SETTINGS = [
    {"features": 6, "gamma": 0.9, **settings}
    for settings in [
        {"algorithm": "tdc-ist", "alpha": {"initial": 0.05, "offset": 100, "power": 0.7}, "beta": 0.05, "eta": 0.01},
        {"algorithm": "td", "alpha": 0.01, "trace_decay": 0.8},
        {"algorithm": "lstd", "trace_decay": 0.5, "ridge": 0.001},
    ]
]


def transitions(count, seed=0):
    random = np.random.default_rng(seed)
    rows, rewards = random.random((count + 1, 6)).tolist(), random.normal(1, 1, count).tolist()
    return [{"phi": rows[n], "reward": rewards[n], "phi_next": rows[n + 1]} for n in range(count)]


def learned_in_process(settings, sent):
    learner = Learner(**settings)
    for transition in sent:
        learner.learn(**transition)
    return learner


def assert_holds(server, name, learner):
    """The server has the learner's step count and weights."""
    weights = server.http.get(f"/v1/sessions/{name}/weights", params={"dense": True}).raise_for_status().json()
    assert weights["steps"] == learner.steps
    np.testing.assert_allclose(weights["theta"], learner.weights().to_dense(), rtol=1e-9, atol=1e-9)
