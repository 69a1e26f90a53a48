import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tdserve import Learner
from tdserve_client import Client, Diverged, TdserveError, pool
from tdserve_client.simulators import Chain, Star
from tests.client.common import TRACED, assert_learned, one_by_one, part
from tests.client.proxies import Proxy
from tests.servers import Server, free_port


def as_mapping(row, base):
    indices = np.flatnonzero(row)[::-1]
    return {"indices": (indices + base).tolist(), "values": row[indices].tolist()}


def as_csr_mapping(rows, base):
    csr = sparse.csr_array(rows)
    return {"indptr": csr.indptr, "indices": csr.indices.astype(int) + base, "values": csr.data}


ROW_FORMS = [
    lambda row, base: row,
    lambda row, base: row.tolist(),
    lambda row, base: tuple(row),
    lambda row, base: row.astype(">f8")[:, None],
    lambda row, base: np.repeat(row, 2)[::2],
    as_mapping,
    lambda row, base: {field: np.array(values, float) for field, values in as_mapping(row, base).items()},
    lambda row, base: sparse.csr_matrix(row),
    lambda row, base: sparse.coo_array(row),
]
MATRIX_FORMS = [
    lambda rows, base: rows,
    lambda rows, base: rows.tolist(),
    lambda rows, base: np.asfortranarray(rows),
    lambda rows, base: sparse.csr_array(rows),
    lambda rows, base: sparse.csc_matrix(rows),
    lambda rows, base: [as_mapping(row, base) if n % 2 else row for n, row in enumerate(rows)],
    as_csr_mapping,
]


@pytest.mark.parametrize("transport", ["ws", "http"])
@settings(max_examples=12)
@given(data=st.data(), base=st.sampled_from([0, 1]), size=st.sampled_from([1, 2000, 2**19]))
def test_every_form_and_split_learns_the_same(server, transport, data, base, size):
    columns = Chain(data.draw(st.integers(0, 99))).steps(120) | {"rho": np.linspace(0, 2, 120)}
    columns |= {"truncated": np.arange(120) % 17 == 16, "gamma": np.where(np.arange(120) % 5, 0.9, 0.5)}
    columns["reward"] = columns["reward"] + 0.25

    def spelled(fields, forms):
        return fields | {key: data.draw(st.sampled_from(forms))(fields[key], base) for key in ("phi", "phi_next")}

    with Client(server.url, transport=transport, message_size=size) as client:
        session = client.session("client-forms", **TRACED, index_base=base)
        try:
            assert session.learn_many(**spelled(part(columns, 0, 50), MATRIX_FORMS)).applied == 50
            for transition in one_by_one(part(columns, 50, 60)):
                session.learn(**spelled(transition, ROW_FORMS))
            session.learn_many(**spelled(part(columns, 60), MATRIX_FORMS))
            assert_learned(session, columns)

            session.reset()
            with session.stream() as stream:
                for transition in one_by_one(part(columns, 0, 30)):
                    stream.send(**spelled(transition, ROW_FORMS))
            assert_learned(session, part(columns, 0, 30))

            values = columns["phi"] @ session.weights().to_dense()
            assert_allclose(session.predict(spelled(columns, MATRIX_FORMS)["phi"]), values, atol=1e-12)
        finally:
            session.delete()


def test_replies_and_reads_match_the_in_process_learner(client, name):
    star = Star(reward=True)
    config = {"algorithm": "tdc", **star.settings, "theta0": star.theta0, "alpha": np.float64(0.001)}
    session, learner, columns = client.session(name, **config), Learner(**config), star.steps(9000)
    for learn in lambda to: to.learn_many(**columns), lambda to: to.learn(**one_by_one(columns)[0]):
        remote, local = learn(session), learn(learner)
        assert (remote.applied, remote.steps) == (local.applied, local.steps)
        assert (remote.value, remote.td_error) == pytest.approx((local.value, local.td_error))
    row = columns["phi"][3]
    for spelling in row, row.tolist(), as_mapping(row, 0):
        assert session.predict(spelling, fresh=False) == pytest.approx(learner.predict(row))
    assert session.weights(top=3).names == learner.weights(top=3).names
    assert_array_equal(session.weights(min_abs=1).indices, learner.weights(min_abs=1).indices)
    assert_allclose(session.state()["w"], learner.state()["w"], atol=1e-9)
    assert (session.steps, session.status, session.config) == (learner.steps, learner.status, learner.config)
    assert session.history()["steps"] == 9001
    assert session.update(alpha=0.002)["config"]["alpha"] == 0.002
    assert session.learn_many(np.zeros((0, 28)), [], np.zeros((0, 28))).applied == 0


def spoiled(columns, field, value):
    column = columns[field].astype(float)
    column[-1:].flat[-1] = value
    assert not columns["terminated"][-1]
    return {field: column}


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda c: spoiled(c, "phi_next", np.nan), r"phi_next\[9999\]\[12\]: .* NaN"),
        (lambda c: spoiled(c, "reward", 1e51), r"reward\[9999\]: 1e\+51"),
        (lambda c: spoiled(c, "rho", -1), r"rho\[9999\]: rho is -1"),
        (lambda c: spoiled(c, "terminated", 0.5), r"terminated\[9999\]: .* true, false"),
        (lambda c: {"phi": sparse.csr_array(spoiled(c, "phi", np.inf)["phi"])}, r"phi\[9999\].values\[\d+\]: .* inf"),
        (lambda c: {"phi": sparse.csr_array(c["phi"][:, :12])}, "of 12 values; the session has 13"),
        (lambda c: {"phi": as_csr_mapping(c["phi"], 2**32)}, "not an index"),
        (lambda c: {"phi": as_csr_mapping(c["phi"], 0) | {"indptr": [0, 5]}}, "indptr"),
        (lambda c: {"phi": [*c["phi"][1:], [1.0]]}, r"phi\[9999\] has 1 values"),
        (lambda c: {"phi_next": c["phi_next"][1:]}, "has 9999 rows; it must have 10000"),
        (lambda c: {"phi_next": None}, "phi_next is missing"),
        (lambda c: {"gamma": 1.5}, "from 0 to 1"),
        (lambda c: {"reward": c["reward"].astype(str)}, "only numbers"),
        (lambda c: {"obs": c["phi"]}, "encoder"),
    ],
)
def test_a_flaw_anywhere_in_a_large_batch_leaves_all_of_it_unlearned(client, name, spoil, said):
    session, columns = client.session(name, **TRACED), Chain().steps(10_000)
    with pytest.raises(TdserveError, match=said) as refusal:
        session.learn_many(**(columns | spoil(columns)))
    assert (refusal.value.status, session.steps) == (422, 0)


@pytest.mark.parametrize("done", [True, False, np.True_, np.array(False), [True], np.array([False])], ids=repr)
def test_done_in_the_place_of_rho_is_refused(client, name, done):
    session, row = client.session(name, **TRACED), [1.0] * 13
    with session.stream() as stream:
        for learn in session.learn, session.learn_many, stream.send:
            with pytest.raises(TdserveError, match="terminated="):
                learn(row, 1.0, row, done)
            learn(row, 1.0, row, 1)
    assert session.steps == 3


@pytest.mark.parametrize("huge", [10**60, -(10**400)], ids=["beyond 64 bits", "beyond a float"])
@pytest.mark.parametrize("field", ["reward", "rho", "gamma", "phi", "phi_next"])
def test_a_huge_integer_is_refused_by_its_field(client, name, field, huge):
    session, row = client.session(name, **TRACED), [1] * 13
    forms = [[huge] * 13, {"indices": [huge]}, {"indices": [0], "values": [huge]}] if "phi" in field else [huge]
    with session.stream() as stream:
        for learn in session.learn, session.learn_many, stream.send:
            for form in forms:
                with pytest.raises(TdserveError, match=field):
                    learn(**{"phi": row, "reward": 1, "phi_next": row, field: form})
    assert session.learn(row, 1, row).steps == 1


def test_numpy_sees_the_dense_weights(client, name):
    weights = client.session(name, algorithm="td", features=3, gamma=0, theta0=[2, 0, 3], index_base=1).weights()
    assert np.asarray(weights, np.float32).tolist() == [2, 0, 3]
    for phi in np.eye(3), sparse.eye_array(3).tocsr():
        assert (phi @ weights).tolist() == [2, 0, 3]


def test_without_a_server_the_error_says_how_to_start_one(server, name):
    for transport in "ws", "http":
        with Proxy(server) as proxy:
            client = Client(proxy.url, retry_for=0, transport=transport)
            session = client.session(name, **TRACED)
        client._endpoint.start_afresh()  # drops the connection that the proxy still relays
        for call in client.sessions, partial(session.learn, [1] * 13, 1, terminated=True):
            with pytest.raises(TdserveError, match="tdserve serve"):
                call()
        client.close()


def test_what_follows_a_terminated_transition_is_ignored(client, name):
    session, columns = client.session(name, **TRACED), Chain().episodes(5)
    holed = np.where(columns["terminated"][:, None], np.nan, columns["phi_next"])
    for phi_next in holed, sparse.csr_array(holed), [None if np.isnan(row[0]) else row for row in holed]:
        session.reset()
        session.learn_many(**(columns | {"phi_next": phi_next}))
        assert_learned(session, columns)


def test_a_refused_transition_does_not_break_the_trace(client, name):
    session, columns = client.session(name, **TRACED), Chain().steps(60)
    columns["reward"] += 1
    for transition in one_by_one(columns):
        for flaw in {"reward": np.nan}, {"phi": [1, 2]}, {"reward": object()}:
            with pytest.raises(TdserveError) as refusal:
                session.learn(**(transition | flaw))
            assert refusal.value.status == 422
        session.learn(**transition)
    assert_learned(session, columns)


def test_a_blow_up_says_how_much_was_learned(server, name):
    star = Star(target="solid")
    with Client(server.url, message_size=20_000) as client:
        session = client.session(name, algorithm="td", alpha=1.0, **star.settings)
        with pytest.raises(TdserveError) as refusal:
            session.learn_many(**star.steps(30_000))
        assert refusal.value.code == "diverged"
        assert f"the first {session.steps:,} of 30,000 transitions were learned" in str(refusal.value)
        assert isinstance(refusal.value, Diverged) and refusal.value.learned == session.steps > 0
        session.reset()
        assert session.learn_many(**star.steps(5)).steps == 5


def test_observations_may_be_numbers_tuples_or_arrays(client, name):
    config = {"algorithm": "td", "gamma": 0.9, "alpha": 0.1}
    single = client.session(name, **config, encoder=[{"type": "one_hot", "size": 3}])
    single.learn(0, 1.0, 1)
    single.learn_many(obs=[1, 2], reward=[2, 3], obs_next=[2, 0], terminated=[False, True])
    assert single.predict(2) == pytest.approx(0.3)
    assert_allclose(single.predict(obs=[[0], [1]]), [0.1, 0.2])

    config["encoder"] = [{"type": "one_hot", "size": 3, "inputs": [0]}, {"type": "raw", "inputs": [1, 2]}]
    pair = client.session(f"{name}-pair", **config)
    spellings = [(1, np.array([0.5, 2], np.float32)), (1, 0.5, 2), np.array([1, 0.5, 2]), (np.int64(1), (0.5, 2))]
    pair.learn_many(spellings, np.ones(4), terminated=True)
    with pair.stream() as stream:
        for obs in spellings:
            stream.send(obs=obs, reward=1, terminated=True)
            pair.learn(obs, 1, terminated=True)
        with pytest.raises(TdserveError, match="has 2 values; the encoder reads 3"):
            stream.send([1, 2], 1, [1, 2])
    assert_learned(pair, {"obs": [[1, 0.5, 2]] * 12, "reward": np.ones(12), "terminated": True}, config)
    assert pair.predict(spellings[0]) == pair.predict(spellings)[1]


def test_an_infinite_bound_is_refused_by_its_place(client, name):
    with pytest.raises(TdserveError, match=r"encoder\[0\].low\[1\] is -inf"):
        client.session(name, gamma=0.9, encoder=[{"type": "tiles", "low": np.array([0, -np.inf]), "high": [1, 1]}])


def test_sessions_are_created_joined_listed_and_deleted(client, name):
    for suffix in "abcde":
        client.session(name + suffix, **TRACED).learn([1] * 13, 1, terminated=True)
    assert client.session(name + "a").steps == client.session(name + "a", **TRACED).steps == 1
    with pytest.raises(TdserveError, match="gamma") as refusal:
        client.session(name + "a", **(TRACED | {"gamma": 0.5}))
    assert refusal.value.status == 409
    gone = client.session(name + "c")
    gone.delete()
    listed = [session["name"] for session in client.sessions(page_size=2)]
    assert [each.removeprefix(name) for each in listed if each.startswith(name)] == list("abde")
    for call in gone.delete, gone.describe, lambda: gone.learn([1] * 13, 1, terminated=True):
        with pytest.raises(TdserveError) as refusal:
            call()
        assert refusal.value.code == "not_found"
    assert "ntd" in [algorithm["name"] for algorithm in client.algorithms()]


def test_snapshots_pass_between_sessions_and_learners(client, name, tmp_path):
    session, columns = client.session(name, **TRACED), Chain().episodes(20)
    session.learn_many(**columns)
    session.save(tmp_path / "saved.npz")
    assert_learned(Learner.load(tmp_path / "saved.npz"), columns)
    assert_learned(client.load(f"{name}-copy", tmp_path / "saved.npz"), columns)
    session.learn_many(**columns)
    with pytest.raises(TdserveError, match="exists; pass replace=True"):
        client.load(name, tmp_path / "saved.npz")
    client.load(name, tmp_path / "saved.npz", replace=True)
    assert session.learn([1] * 13, 1, terminated=True).steps == len(columns["reward"]) + 1

    session.delete()
    with pytest.raises(TdserveError):
        session.save(tmp_path / "saved.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["saved.npz"]
    assert_learned(Learner.load(tmp_path / "saved.npz"), columns)


def test_threads_share_a_client_and_nothing_outlives_it(server, name, monkeypatch):
    def open_sockets():
        return sum(each.raddr[1:] == (server.port,) for each in psutil.Process().net_connections())

    monkeypatch.setattr(pool, "KEPT_LINKS", 3)
    threads, sockets = set(threading.enumerate()), open_sockets()
    with Client(server.url) as client:
        sessions = [client.session(f"{name}-{number}", **TRACED) for number in range(10)]
        for session in sessions:
            session.learn([1] * 13, 1, terminated=True)
        assert open_sockets() <= sockets + 4
        stream = sessions[0].stream()  # left open, for the client to flush

        def work(number):
            sessions[number % 10].learn([1] * 13, 1, terminated=True)
            for _ in range(50):
                stream.send([1] * 13, 1, terminated=True)

        with ThreadPoolExecutor(4) as workers:
            list(workers.map(work, range(200)))
    assert set(threading.enumerate()) <= threads and open_sockets() <= sockets
    steps = [server.http.get(f"/v1/sessions/{session.name}").json()["steps"] for session in sessions]
    assert steps == [10_021] + [21] * 9
    for call in sessions[0].describe, sessions[0].stream, lambda: sessions[9].learn([1] * 13, 1, terminated=True):
        with pytest.raises(TdserveError, match="client is closed"):
            call()


def test_the_environment_gives_the_url_and_token_and_limits_are_named(monkeypatch):
    with Server("memory", "--max-message", "64KiB", env={"TDSERVE_TOKEN": "secret"}) as server:
        monkeypatch.setenv("TDSERVE_URL", server.url + "/")
        monkeypatch.setenv("TDSERVE_TOKEN", "secret")
        columns = Chain().steps(3000)
        with Client() as client, pytest.raises(TdserveError, match="message_size") as refusal:
            client.session("guarded", **TRACED).learn_many(**columns)
        assert refusal.value.status == 413
        with Client(message_size=50_000) as client:
            client.session("guarded").learn_many(**columns)
            assert_learned(client.session("guarded"), columns)
        with Client(token="wrong") as client, pytest.raises(TdserveError, match="TDSERVE_TOKEN") as refusal:
            client.sessions()
        assert refusal.value.status == 401


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ws://localhost", "http://", "http://localhost:99999", "http://a..b"]
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(TdserveError, match="must look like"):
        Client(url)


@pytest.mark.parametrize("bad", ["", "..", "a/weights", "a?b", "a\n", "x" * 129])
def test_a_bad_name_reaches_no_route(bad):
    with Client(f"http://127.0.0.1:{free_port()}") as client, pytest.raises(TdserveError, match="session's name"):
        client.session(bad)


def test_the_client_imports_nothing_of_the_server():
    code = "from tdserve_client import *; import tdserve_client.simulators, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tdserve", "numba", "fastapi", "scipy", "pandas"} & set(modules)


def test_a_column_vector_is_one_row_and_a_reward_may_be_a_flag(client, name):
    settings = {"algorithm": "td", "features": 3, "gamma": 0.9, "alpha": 0.5}
    for learner in client.session(name, **settings), Learner(**settings):
        learner.learn([1, 0, 0], np.True_, terminated=True)
        assert learner.predict(np.ones((3, 1))) == 0.5
