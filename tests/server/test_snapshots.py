"""A snapshot carries a whole session. One that is uploaded is not trusted."""

import io
import json
import zipfile

import numpy as np
import pytest

from tdserve import Learner
from tdserve_client import TdserveError
from tests.server.common import PLAIN, STEP, TILED, TRACED, Session, assert_agrees, assert_refused, teach, walk
from tests.servers import Server

NAMED = TRACED | {"features": ["a", "b", "c"], "alpha": {"initial": 0.1, "offset": 10, "power": 1}}
SETTINGS = [
    NAMED,
    TILED,
    *({"algorithm": a, "features": 3, "gamma": 0.9} for a in ("tdc-rda", "ntd", "auto", "td-ist")),
]


def walk_for(settings, count, seed=0):
    return walk(np.random.default_rng(seed), count, *((1, "obs") if "encoder" in settings else ()))


def unpack(snapshot):
    return dict(np.load(io.BytesIO(snapshot), allow_pickle=False))


def pack(arrays, save=np.savez):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["algorithm"])
def test_learning_goes_on_unbroken_from_server_to_learner_and_back(server, small, tmp_path, settings):
    transitions, file = walk_for(settings, 300), tmp_path / "session.npz"
    first, second, unbroken = Session(server, **settings), Session(small), Learner(**settings)
    numbered = {"transitions": transitions[:100], "seq": 0}
    first.learn(numbered)
    file.write_bytes(first.snapshot())
    learner = Learner.load(file)
    teach(learner, transitions[100:200])
    learner.save(file)
    created = second.call("PUT", "snapshot", file.read_bytes())
    assert (created.status_code, created.json()) == (201, second.get())
    assert second.learn(numbered)["duplicate"]
    second.learn({"transitions": transitions[200:], "seq": 1})
    teach(unbroken, transitions)
    assert_agrees(second, unbroken)


def test_a_copy_keeps_the_patch_and_the_settings_that_join_it(server):
    original, copy = Session(server, **PLAIN), Session(server)
    original.ok("PATCH", body={"alpha": 0.01})
    copy.ok("PUT", "snapshot", pack(unpack(original.snapshot()), np.savez_compressed))
    joined = copy.call("PUT", body=PLAIN)
    assert (joined.status_code, joined.json()["config"]["alpha"]) == (200, 0.01)


def test_an_existing_session_is_replaced_only_when_asked(durable):
    source, target = Session(durable, **TRACED), Session(durable, **PLAIN | {"features": 1})
    source.learn([STEP] * 2)
    before = target.everything()
    assert_refused(target.call("PUT", "snapshot", source.snapshot()), 409, "exists", hint="replace=true")
    assert target.everything() == before
    with target.connect() as connection:
        assert target.ok("PUT", "snapshot", source.snapshot(), replace=True) == source.get() | {"name": target.name}
        connection.send(json.dumps(STEP))
        assert json.loads(connection.recv(30)) == source.learn(STEP)


def test_a_snapshot_may_be_larger_than_a_message(small):
    original, copy = Session(small, **PLAIN | {"features": 100_000}), Session(small)
    original.learn({"phi": {"indices": [99_999]}, "reward": 1, "terminated": True})
    assert len(original.snapshot()) > 2**20
    copy.ok("PUT", "snapshot", original.snapshot())
    assert copy.get("weights") == original.get("weights")


def test_whatever_a_server_exports_it_can_import():
    theta0 = np.random.default_rng(0).normal(size=40_000).tolist()
    with Server("memory", "--max-memory", "8MiB") as server:
        session = Session(server, **PLAIN | {"features": len(theta0), "theta0": theta0})
        snapshot = session.snapshot()
        session.call("DELETE")
        session.ok("PUT", "snapshot", snapshot)
        assert session.get("state")["theta"] == theta0


STATS = "diagnostics0.stats"


def with_header(change):
    def spoil(arrays):
        header = json.loads(arrays["header"].tobytes())
        return pack(arrays | {"header": np.frombuffer(json.dumps(header | change(header)).encode(), np.uint8)})

    return spoil


def with_settings(**changes):
    def change(header):
        header["resolved"]["variants"][0]["settings"] |= {name: v for name, v in changes.items() if name != "features"}
        return {"created": header["created"] | changes}

    return with_header(change)


def with_array(name, change):
    return lambda arrays: pack(arrays | {name: change(arrays[name])})


def claiming_a_terabyte(name):
    def spoil(arrays):
        file = io.BytesIO(pack({key: array for key, array in arrays.items() if key != name}))
        with zipfile.ZipFile(file, "a") as archive, archive.open(f"{name}.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (2**37,)})
        return file.getvalue()

    return spoil


SPOILED = {
    "empty": lambda _: b"",
    "text": lambda _: b"not a zip file",
    "cut short": lambda arrays: pack(arrays)[:-200],
    "changed bytes": lambda arrays: pack(arrays).replace(arrays[STATS].tobytes(), (2 * arrays[STATS]).tobytes()),
    "someone else's": lambda _: pack({"weights": np.ones(3)}),
    "a missing array": lambda arrays: pack({name: array for name, array in arrays.items() if name != STATS}),
    "a newer format": with_array("format", lambda version: version + 1),
    "a pickle": with_array(STATS, lambda table: table.astype(object)),
    "a shorter array": with_array(STATS, lambda table: table[:, :-1]),
    "another type": with_array(STATS, lambda table: table.astype(np.float32)),
    "NaN": with_array(STATS, lambda table: table * np.nan),
    "an infinite trace": with_array("streams.learner0.trace_values", lambda values: values + np.inf),
    "an index too high": with_array("streams.learner0.trace_indices", lambda indices: indices + 1),
    "a negative index": with_array("streams.learner0.trace_indices", lambda indices: indices - 1),
    "a huge array claimed": claiming_a_terabyte(STATS),
    "a huge header claimed": claiming_a_terabyte("header"),
    "no JSON": with_array("header", lambda header: header[:-1]),
    "a history that a kernel would overrun": with_header(lambda _: {"steps": 5000}),
    "a negative length": with_array("streams.lengths", lambda lengths: lengths - 1),
    "a prediction twice": with_header(lambda h: {"resolved": {"variants": h["resolved"]["variants"] * 2}}),
    "negative steps": with_header(lambda _: {"steps": -1}),
    "too many steps": with_header(lambda _: {"steps": 2**63}),
    "a stream twice": with_header(lambda header: {"streams": header["streams"] * 2}),
    "more features than it holds": with_settings(features=4),
    "more features than the limit": with_settings(features=2**40),
    "a huge matrix": with_settings(algorithm="lstd", features=100_000, alpha=None, beta=None),
    "a bad setting": with_settings(gamma=2),
    "another algorithm": with_settings(algorithm="lstd", alpha=None, beta=None),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_spoiled_snapshot_is_refused_and_replaces_nothing(small, tmp_path, fault):
    session, unborn = Session(small, **TRACED), Session(small)
    session.learn([STEP, STEP | {"phi": [1, 1, 1]}])
    before, spoiled = session.everything(), SPOILED[fault](unpack(session.snapshot()))
    for target in (session, unborn):
        assert_refused(target.call("PUT", "snapshot", spoiled, replace=True), 422)
    assert session.everything() == before
    assert_refused(unborn.call("GET"), 404)
    (tmp_path / "spoiled.npz").write_bytes(spoiled)
    with pytest.raises(TdserveError):
        Learner.load(tmp_path / "spoiled.npz")


def test_a_small_file_that_unpacks_past_the_memory_limit_is_refused(small):
    arrays = unpack(Session(small, **PLAIN).snapshot())
    padded = np.concatenate([arrays["header"], np.full(2**25, ord(" "), np.uint8)])
    assert_refused(Session(small).call("PUT", "snapshot", pack(arrays | {"header": padded}, np.savez_compressed)), 507)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["algorithm"])
def test_finite_nonsense_in_any_array_never_breaks_the_server(small, settings):
    session, random = Session(small, **settings), np.random.default_rng(0)
    session.learn(walk_for(settings, 250))
    arrays, following = unpack(session.snapshot()), walk_for(settings, 20, seed=1)
    for name, array in arrays.items():
        for extremes in ([-1, 0, 2**31, -(2**40)], [1e308, -1e308, 5e-324]) if array.dtype == float else ():
            nonsense = np.where(random.random(array.shape) < 0.7, random.choice(extremes, array.shape), array)
            responses = [session.call("PUT", "snapshot", pack(arrays | {name: nonsense}), replace=True)]
            responses.append(session.call("POST", "transitions", following))
            responses += [session.call("GET", route) for route in ("", "weights", "state", "history")]
            responses.append(small.http.get("/v1/sessions"))
            assert all(response.status_code < 500 for response in responses), name
