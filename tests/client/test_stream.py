import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tdserve import Learner
from tdserve_client import TdserveError, records
from tdserve_client.batch import InputSpec
from tdserve_client.simulators import Chain, Star
from tests.client.common import TRACED, assert_learned, one_by_one, wait_until


def test_send_copies_what_it_is_given(client, name):
    session, columns = client.session(name, **TRACED), Chain().steps(5000)
    phi, values, reward = np.empty(13), [], np.empty(())
    with session.stream() as stream:
        for number, transition in enumerate(one_by_one(columns)):
            phi[:], values[:], reward[...] = transition["phi"], transition["phi_next"], transition["reward"]
            phi_next = values if number < 4000 else {"indices": list(range(13)), "values": values}
            stream.send(phi, reward, phi_next, terminated=transition["terminated"])
    assert stream.learned == 5000
    assert_learned(session, columns)


def test_a_quiet_callers_transitions_leave_by_themselves(client, name):
    session = client.session(name, **TRACED)
    with session.stream() as stream:
        for steps in 1, 2:
            stream.send({"indices": [3]}, 1, terminated=True)
            wait_until(lambda: session.steps == stream.learned == steps)  # noqa: B023
        stream.send({"indices": []}, 1, {"indices": [1, 1]})
        assert stream.flush().steps == session.steps == 3
    with pytest.raises(TdserveError, match="closed"):
        stream.send({"indices": [3]}, 1, terminated=True)


def test_open_streams_keep_traces_of_their_own(client, name):
    config = {"algorithm": "lstd", "features": 13, "gamma": 0.9, "trace_decay": 0.8}
    session, learner = client.session(name, **config), Learner(**config)
    runs = [Chain(seed).steps(200) | {"truncated": np.arange(200) == 199} for seed in range(3)]
    streams = [session.stream() for _ in runs]
    for transitions in zip(*map(one_by_one, runs), strict=True):
        for stream, transition in zip(streams, transitions, strict=True):
            stream.send(**transition)
            stream.flush()
    for run in runs:
        learner.learn_many(**run)
    assert_allclose(session.weights().to_dense(), learner.weights().to_dense(), atol=1e-9)


def test_a_bad_transition_is_refused_by_its_own_send(client, name):
    session, columns = client.session(name, **TRACED), Chain().steps(40)
    columns["reward"] += 1
    flaws = [
        ("phi", [0] * 12 + [np.nan]),
        ("phi", np.full(13, -np.inf, np.float32)),
        ("phi", np.zeros(12)),
        ("phi", np.zeros((13, 13))),
        ("phi", ["1"] * 13),
        ("phi", np.array(["1"] * 13)),
        ("phi", {"indices": [13]}),
        ("phi", {"indices": [-1]}),
        ("phi", {"indices": [0.5]}),
        ("phi", {"indices": [1], "values": [1, 2]}),
        ("phi", {"indices": [1], "value": [1]}),
        ("phi_next", {"indices": [1], "values": [2e50]}),
        ("phi_next", None),
        ("reward", None),
        ("reward", "1"),
        ("reward", [1, 2]),
        ("reward", np.nan),
        ("rho", -0.5),
        ("rho", np.inf),
        ("gamma", 1.1),
        ("gamma", np.nan),
    ]
    with session.stream() as stream:
        for transition in one_by_one(columns):
            for field, value in flaws:
                with pytest.raises(TdserveError) as refusal:
                    stream.send(**(transition | {field: value, "terminated": False}))
                assert refusal.value.status == 422 and refusal.value.field.startswith(field)
            stream.send(**(transition | {"reward": [transition["reward"]]}))
    assert_learned(session, columns)


@settings(max_examples=300)
@given(st.floats() | st.floats(-1e51, 1e51), st.integers(0, 4))
def test_the_quick_check_refuses_just_what_the_server_would(value, position):
    numbers = np.ones(5)
    numbers[position] = value
    spec = InputSpec(2, 0.9)
    arguments = spec, numbers[:2], numbers[2], numbers[3:], 1, False, False, None
    if abs(value) <= 1e50:
        (batch,) = records.joined(spec, [records.transition(*arguments)])
        assert [*batch.phi.values, *batch.rewards[0], *batch.phi_next.values] == numbers.tolist()
    else:
        with pytest.raises(TdserveError, match=r"finite|too large"):
            records.transition(*arguments)


def test_a_refusal_by_the_server_ends_the_stream_and_says_how_far_it_got(client, name):
    star = Star(target="solid")
    session = client.session(name, algorithm="td", alpha=1.0, **star.settings)
    with pytest.raises(TdserveError) as refusal, session.stream() as stream:
        for transition in one_by_one(star.steps(30_000)):
            stream.send(**transition)
    assert refusal.value.code == "diverged"
    assert f"first {session.steps:,} transitions were learned" in str(refusal.value)
    assert refusal.value.learned == session.steps
    with pytest.raises(TdserveError) as again:
        stream.send(**transition)
    assert again.value is refusal.value


def test_deleting_the_session_fails_its_stream(client, name):
    session = client.session(name, **TRACED)
    with pytest.raises(TdserveError) as refusal, session.stream() as stream:
        stream.send([1] * 13, 1, terminated=True)
        stream.flush()
        session.delete()
        stream.send([1] * 13, 1, terminated=True)
    assert refusal.value.code == "not_found"


def test_a_script_that_crashes_or_forgets_to_close_loses_nothing(server, client, name):
    session = client.session(name, **TRACED)
    with pytest.raises(ZeroDivisionError), session.stream() as stream:
        stream.send([1] * 13, 1, terminated=True)
        raise ZeroDivisionError
    script = f"from tdserve_client import Client; Client('{server.url}').session('{name}').stream()"
    subprocess.run([sys.executable, "-c", script + ".send([1] * 13, 1, terminated=True)"], check=True, timeout=60)
    assert session.steps == 2
