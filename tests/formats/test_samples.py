"""What each released format stored still opens, whole, and goes on learning as it did then."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tdserve import Learner
from tdserve.formats import snapshot
from tdserve.store import database
from tests.formats.dumps import run_postgres_tool
from tests.servers import Server

HERE = Path(__file__).parent
ARCHIVES = sorted(HERE.glob("*/sessions.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.parent.name)
def folder(request, tmp_path_factory):
    with tarfile.open(request.param) as archive:
        archive.extractall(unpacked := tmp_path_factory.mktemp("samples"), filter="data")
    return unpacked


def expected(folder, with_snapshot=False):
    sessions = json.loads((folder / "expected.json").read_text())
    return {name: s for name, s in sessions.items() if not with_snapshot or (folder / f"{name}.npz").exists()}


def assert_holds(found, wanted, where, tolerance=1e-8):
    """All that is wanted is there, numbers up to rounding. More may have been added since."""
    if isinstance(wanted, dict):
        for key in wanted:
            assert_holds(found[key], wanted[key], f"{where} {key}", tolerance)
    elif isinstance(wanted, list) and any(item is None or isinstance(item, dict) for item in wanted):
        for number, pair in enumerate(zip(found, wanted, strict=True)):
            assert_holds(*pair, f"{where} {number}", tolerance)
    elif isinstance(wanted, float | list) and np.array(wanted).dtype == float:
        scale = np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale, err_msg=where)
    else:
        assert found == wanted, where


def assert_reads(server, path, seen, tolerance):
    """Of the description, all but the diagnostics, which may come to be worked out otherwise."""
    lasting, query = {key: seen["description"][key] for key in ("config", "steps", "episodes")}, seen.get("query", {})
    assert_holds(server.http.get(path).json(), lasting, path)
    weights = server.http.get(f"{path}/weights", params={"dense": True, **query}).json()
    assert_holds(weights["theta"], seen["theta"], path, tolerance)
    if "state" in seen:
        assert_holds(server.http.get(f"{path}/state", params=query).json(), seen["state"], path, tolerance)


def assert_goes_on(server, name, session):
    path, tolerance = f"/v1/sessions/{name}", session.get("tolerance", 1e-8)
    assert server.http.put(path, json=session["settings"]).status_code == 200, name
    assert_reads(server, path, session["before"], tolerance)
    for body in session["last"]:
        assert server.http.post(f"{path}/transitions", content=body).json()["duplicate"], name
    for body, reply in zip(session["next"], session["replies"], strict=True):
        assert_holds(server.http.post(f"{path}/transitions", content=body).json(), reply, name, tolerance)
    assert_reads(server, path, session["after"], tolerance)


def assert_store_opens(store, sessions, every=1):
    """All of the sessions are listed, and one in `every` is tried."""
    with Server(store) as server:
        listed = {session["name"]: session for session in server.http.get("/v1/sessions").json()["sessions"]}
        assert listed.keys() == sessions.keys()
        for name, session in sessions.items():
            assert_holds(listed[name]["config"], session["before"]["description"]["config"], name)
        for name in list(sessions)[::every]:
            assert_goes_on(server, name, sessions[name])


def test_the_current_formats_have_samples():
    assert {str(database.FORMAT), str(snapshot.FORMAT)} <= {archive.parent.name for archive in ARCHIVES}


def test_a_sqlite_store(folder, tmp_path):
    assert_store_opens(shutil.copy(folder / "store.sqlite", tmp_path), expected(folder))


def test_a_postgres_store(folder, postgres):
    url = postgres.new_database()
    run_postgres_tool("psql", "--set=ON_ERROR_STOP=1", f"--file={folder / 'postgres.sql'}", url)
    assert_store_opens(url, expected(folder, with_snapshot=True), every=3)  # the records are SQLite's


def test_snapshots(folder, server, name):
    for sample, session in expected(folder, with_snapshot=True).items():
        file, path = folder / f"{sample}.npz", f"/v1/sessions/{name}-{sample}"
        theta = Learner.load(file).weights(**session["before"].get("query", {})).to_dense()
        assert_holds(theta, session["before"]["theta"], sample, session.get("tolerance", 1e-8))
        server.http.put(f"{path}/snapshot", content=file.read_bytes()).raise_for_status()
        assert_goes_on(server, f"{name}-{sample}", session)
        server.http.delete(path).raise_for_status()


def test_the_loose_samples_of_format_1(tmp_path):
    with Server(shutil.copy(HERE / "1" / "store.sqlite", tmp_path)) as server:
        for name, session in expected(HERE / "1").items():
            copy = f"/v1/sessions/{name}-copy"
            server.http.put(f"{copy}/snapshot", content=(HERE / "1" / f"{name}.npz").read_bytes()).raise_for_status()
            for path in f"/v1/sessions/{name}", copy:
                assert_holds(server.http.get(f"{path}/state").json(), {k: session[k] for k in ("steps", "theta")}, path)
                assert server.http.post(f"{path}/transitions", content=session["last"]).json()["duplicate"]
                assert server.http.post(f"{path}/transitions", content=session["next"]).json()["applied"]
                assert_holds(server.http.get(f"{path}/state").json()["theta"], session["theta_after_next"], path)
