import io
import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tdserve.cli import main
from tdserve_client import Client
from tdserve_client.simulators import Boyan, Chain, Star
from tests.client.common import wait_until
from tests.servers import TDSERVE, Server, clean_environment, free_port


@pytest.fixture
def tdserve(server, monkeypatch, capsys):
    """Runs a command against the shared server, and gives its output. One that fails must do so in one line."""
    monkeypatch.setenv("TDSERVE_URL", server.url)
    monkeypatch.delenv("TDSERVE_TOKEN", raising=False)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["tdserve", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert (bool(ending.value.code), len(err.splitlines())) == (fails, fails), err
        return err if fails else json.loads(out) if "--json" in arguments else out

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def row(output, label):
    """The cells after `label` on the first line that starts with it."""
    return next(line for line in output.splitlines() if line.startswith(label)).removeprefix(label).split()


@pytest.mark.parametrize(("algorithm", "transport", "allowed"), [("ntd", "ws", 0.03), ("tdc-ist", "http", 0.12)])
def test_defaults_learn_the_chain(tdserve, name, algorithm, transport, allowed):
    output = tdserve("simulate", "chain", "--session", name, "--algorithm", algorithm, "--transport", transport)
    weights, chain = tdserve("weights", name, "--json"), Chain()
    theta = dict(zip(weights["names"], weights["values"], strict=True))
    theta = [theta.get(feature, 0) for feature in chain.feature_names]
    assert weights["steps"] == 62_000
    assert abs(theta - chain.td_solution).max() < allowed
    assert row(output, "bit4") == [f"{theta[0]:.4f}", "0.3361"]
    assert row(output, "RMSVE") == [f"{chain.rmsve(theta):.4f}", "0.1004"]


def test_td_diverges_on_bairds_star_and_the_commands_say_so(tdserve, name):
    arguments = ["--session", name, "--algorithm", "td", "--set", "alpha=.01", "--steps", 1000]
    assert row(tdserve("simulate", "star", "--target", "solid", *arguments), "status") == ["diverged"]
    assert row(tdserve("sessions"), name)[:3] == ["td", "diverged", "1,000"]
    assert "diverged" in tdserve("weights", name)


@pytest.mark.parametrize("algorithm", ["tdc", "ntd"])
def test_gradient_methods_survive_bairds_star(tdserve, name, algorithm):
    result = tdserve("simulate", "star", "--target", "solid", "--session", name, "--algorithm", algorithm, "--json")
    assert result["status"] != "diverged" and result["rmsve"] < 5.3184


def test_ntd_finds_the_values_of_the_papers_star(tdserve, server, name):
    assert tdserve("simulate", "star", "--session", name, "--algorithm", "ntd", "--json")["steps"] == 50_000
    with Client(server.url) as client:
        assert abs(Star().values(client.session(name).weights().to_dense())).max() < 0.1


def test_simulate_takes_its_options_and_feeds_a_session_made_elsewhere(tdserve, server, name):
    assert row(tdserve("simulate", "star", "--reward", "--noise", 0, "--session", name), "state 6")[1] == "6.0000"
    assert "--session" in tdserve("simulate", "boyan", "--session", name, fails=True)
    with Client(server.url) as client:
        session = client.session(f"{name}-own", features=4, gamma=1, algorithm="lstd")
        result = tdserve("simulate", "boyan", "--session", session.name, "--steps", 2500, "--seed", 3, "--json")
        assert result["rmsve"] == Boyan().rmsve(session.weights().to_dense()) < 0.5
        assert result["episodes"] == Boyan(3).steps(2500)["terminated"].sum()


def test_export_and_import(tdserve, name, tmp_path):
    file, copy = tmp_path / "saved.npz", f"{name}-copy"
    tdserve("simulate", "boyan", "--session", name, "--steps", 500)
    assert tdserve("export", name, file, "--json")["bytes"] == file.stat().st_size
    assert "500 steps" in tdserve("import", copy, file)
    assert "--replace" in tdserve("import", copy, file, fails=True)
    assert tdserve("import", copy, file, "--replace", "--json")["steps"] == 500
    assert tdserve("weights", copy, "--top", 2, "--json") == tdserve("weights", name, "--top", 2, "--json")
    assert {name, copy} <= {session["name"] for session in tdserve("sessions", "--json")["sessions"]}
    assert "folder" in tdserve("export", name, tmp_path / "nowhere" / "x.npz", fails=True)
    file.write_text("no snapshot")
    assert "snapshot" in tdserve("import", f"{name}-bad", file, fails=True)


def test_export_overwrites_only_a_snapshot_or_an_empty_file(tdserve, name, tmp_path):
    tdserve("simulate", "boyan", "--session", name, "--steps", 10)
    (tmp_path / "notes.txt").write_text("mine")
    np.savez(tmp_path / "arrays.npz", theta=[1])
    for file in list(tmp_path.iterdir()):
        before = file.read_bytes()
        assert "not a snapshot" in tdserve("export", name, file, fails=True)
        assert file.read_bytes() == before
    (file := tmp_path / "empty").touch()
    tdserve("export", name, file)
    tdserve("reset", name)
    tdserve("export", name, file)
    assert tdserve("import", f"{name}-copy", file, "--json")["steps"] == 0


def test_reset_and_delete(tdserve, server, name):
    tdserve("simulate", "boyan", "--session", name, "--steps", 10)
    assert tdserve("reset", name, "--json")["steps"] == 0
    assert tdserve("delete", name) == f"Deleted {name}\n"
    assert server.http.get(f"/v1/sessions/{name}").status_code == 404


def test_predictions_are_listed_and_weights_ranked_by_effect(tdserve, server, name):
    phi = np.random.default_rng(0).normal(size=(200, 2)) * [1, 1e-4]
    predictions = [{"name": "both"}, {"name": "twice", "algorithm": "lstd"}]
    with Client(server.url) as client:
        session = client.session(name, features=["wide", "tiny"], gamma=0, predictions=predictions)
        session.learn_many(phi, np.outer(phi @ [1, 100], [1, 2]), terminated=True)
    assert row(tdserve("sessions"), name)[-1] == "2"
    assert row(tdserve("sessions", name), "twice")[0] in ("learning", "converged")
    assert "--prediction" in tdserve("weights", name, fails=True)
    asked = "weights", name, "--prediction", "twice", "--top", 1
    assert tdserve(*asked, "--json")["names"] == ["tiny"]
    assert tdserve(*asked, "--order", "effect", "--json")["effects"] == pytest.approx([2], rel=0.2)
    assert row(tdserve(*asked, "--order", "effect"), "0")[0] == "wide"


def test_observations_go_on_from_one_run_to_the_next(tdserve, name, monkeypatch):
    settings = "--set", "features=2", "--set", "gamma=0", "--set", "algorithm=td", "--set", "alpha=0.5"
    assert tdserve("observe", name, "[1, 0]", *settings) == "0.0\n"
    reply = tdserve("observe", name, '{"observe": [1, 0], "reward": 1}', "--json")
    assert reply == {"applied": 1, "steps": 1, "value": 0.5}
    assert tdserve("observe", name, '{"observe": [1, 0], "reward": 1}') == "0.75\n"
    lines = b'{"observe": [0, 1], "reward": 1}\n\n{"observe": [0, 1], "rewrad": 1}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    assert "line 3: unknown field 'rewrad'" in tdserve("observe", name, fails=True)
    assert tdserve("weights", name, "--json")["values"] == [0.875]


def test_readings_get_predictions_by_name(tdserve, name, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"a": 2}\n[2, 5]\n')))
    output = tdserve("observe", name, "--set", 'signals=["a", "b"]', "--set", "horizons=[1]")
    assert [*map(json.loads, output.splitlines())] == [{"a@1": 2, "b@1": None}, {"a@1": 2, "b@1": 5}]
    assert row(tdserve("sessions"), name)[0] == "signals"


def test_names_are_shown_and_not_obeyed(tdserve, server, name):
    with Client(server.url) as client:
        client.session(name, features=["[bold]a[/]", "b\x1b[2J\nc"], gamma=0, algorithm="td", theta0=[1, 2])
    output = tdserve("weights", name)
    assert (row(output, "0"), row(output, "1")) == (["[bold]a[/]", "1"], [r"b\x1b[2J\nc", "2"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("wieghts", "wieghts"),
        ("weights", "name"),
        ("weights absent", "absent"),
        ("weights ../x", "name"),
        ("weights x --top 0", "--top"),
        ("sessions --nonsense", "--nonsense"),
        ("sessions --url localhost:8000", "URL"),
        pytest.param(f"sessions --url http://127.0.0.1:{free_port()}", "tdserve serve", id="no server"),
        ("delete absent", "absent"),
        ("reset absent", "absent"),
        ("import x absent.npz", "absent.npz"),
        ("simulate", "chain"),
        ("simulate maze", "'problem': 'maze' is not one of"),
        ("serve --sync never", "): 'never' is not one of"),
        ("simulate chain --reward", "star"),
        ("simulate chain --steps -1", "--steps"),
        ("simulate chain --set alpha", "NAME=VALUE"),
        ("simulate chain --set gamma=0.5", "gamma"),
        ("simulate chain --session mistaken --set alhpa=1", "alpha"),
        ("simulate chain --session mistaken --algorithm td --set alpha=nan", "alpha"),
        ("simulate chain --session mistaken --algorithm tdd", "algorithm"),
        ("simulate star --session blown --target solid --algorithm td --set alpha=1", "reset"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(tdserve, arguments, cause):
    assert cause.lower() in tdserve(*arguments.split(), fails=True).lower()


def test_help_and_version_import_nothing_heavy():
    for option in "--help", "--version":
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *TDSERVE[1:], option], capture_output=True, text=True
        )
        assert done.returncode == 0 and "tdserve" in done.stdout
        assert not {"numpy", "httpx", "fastapi"} & set(done.stderr.split())


def test_an_endless_simulator_waits_for_its_server_and_stops_when_told():
    server = Server("memory")
    server.may_fork = False  # or it is up before the simulator has to wait
    command = [*TDSERVE, "simulate", "chain", "--steps", "0"]
    with subprocess.Popen(command, env=clean_environment(TDSERVE_URL=server.url), stderr=subprocess.PIPE) as simulator:
        try:
            with server:
                assert b"RMSVE" in simulator.stderr.readline()
                assert server.http.get("/v1/sessions/chain").json()["steps"] > 0
                simulator.terminate()
                assert simulator.wait(30) == 0
        finally:
            simulator.kill()


def start_demo(folder):
    env = clean_environment(TMPDIR=str(folder), TDSERVE_STORE="mine.db", TDSERVE_MAX_FEATURES="1")
    demo = psutil.Popen(
        [*TDSERVE, "demo"], cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    wait_until(demo.children)
    return demo, demo.children()[0]


def test_the_demo_shows_a_sparse_result_and_leaves_nothing_behind(tmp_path):
    demo, server = start_demo(tmp_path)
    output, errors = demo.communicate(timeout=240)
    assert (demo.returncode, errors) == (0, "")
    chain, star = output.split("The star")
    assert row(chain, "noise weights kept")[6:9] == ["0", "of", "10"]
    assert max(map(float, row(chain, "RMSVE"))) < 0.15
    assert max(map(float, row(star, "RMSVE"))) < 0.1
    assert not server.is_running() and not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path, how):
    demo, server = start_demo(tmp_path)
    wait_until(lambda: server.cpu_times().user > 0.1)
    demo.send_signal(how)
    _, errors = demo.communicate(timeout=60)
    assert (demo.returncode, errors) == (130, "")
    assert not server.is_running() and not list(tmp_path.iterdir())
