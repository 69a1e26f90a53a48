"""What each released format stored still opens, whole, and goes on learning."""

import json
import shutil
from pathlib import Path

import pytest

from tdserve import Learner
from tdserve.formats import snapshot
from tdserve.store import database
from tests.servers import Server

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


def expected(folder):
    return json.loads((folder / "expected.json").read_text()).items()


def check(server, name, session):
    path = f"/v1/sessions/{name}"
    state = server.http.get(f"{path}/state").json()
    assert state["steps"] == session["steps"]
    assert state["theta"] == pytest.approx(session["theta"], abs=1e-9)
    assert server.http.post(f"{path}/transitions", content=session["last"]).json()["duplicate"]
    assert server.http.post(f"{path}/transitions", content=session["next"]).json()["applied"]
    assert server.http.get(f"{path}/state").json()["theta"] == pytest.approx(session["theta_after_next"], abs=1e-9)


def test_the_current_formats_have_samples():
    assert {str(database.FORMAT), str(snapshot.FORMAT)} <= {folder.name for folder in SAMPLES}


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_a_store(folder, tmp_path):
    with Server(shutil.copy(folder / "store.sqlite", tmp_path)) as server:
        for name, session in expected(folder):
            check(server, name, session)


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_snapshots(folder, server, name):
    for sample, session in expected(folder):
        file = folder / f"{sample}.npz"
        assert Learner.load(file).weights().to_dense() == pytest.approx(session["theta"], abs=1e-9)
        server.http.put(f"/v1/sessions/{name}-{sample}/snapshot", content=file.read_bytes()).raise_for_status()
        check(server, f"{name}-{sample}", session)
