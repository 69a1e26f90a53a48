import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.servers import clean_environment

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(server, *command):
    environment = clean_environment(TDSERVE_URL=server.url)
    finished = subprocess.run(command, cwd=EXAMPLES, env=environment, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def has_node_with_websocket():
    probe = ["node", "--experimental-websocket", "-e", "WebSocket"]
    return shutil.which("node") and subprocess.run(probe, capture_output=True).returncode == 0


def learned_and_exact(output, rows):
    return np.loadtxt(output.splitlines()[-rows:], usecols=(1, 2), unpack=True)


def drive(position, velocity, rng):
    """One step of many cars under the example's policy, by MountainCar's equations."""
    push = np.where(rng.random(len(position)) < 0.2, rng.integers(-1, 2, len(position)), np.where(velocity >= 0, 1, -1))
    velocity = np.clip(velocity + 0.001 * push - 0.0025 * np.cos(3 * position), -0.07, 0.07)
    position = np.clip(position + velocity, -1.2, 0.6)
    velocity[(position == -1.2) & (velocity < 0)] = 0
    running = (position < 0.5) | (velocity < 0)
    return position[running], velocity[running], running


def mountain_car_values(rng):
    """500 visited states, and the mean return of 100 rollouts from each."""
    position, velocity, visited = rng.uniform(-0.6, -0.4, 100), np.zeros(100), []
    while len(position):
        visited += zip(position, velocity, strict=True)
        position, velocity, _ = drive(position, velocity, rng)
    states = rng.choice(visited, 500, replace=False)
    position, velocity = np.repeat(states, 100, axis=0).T
    returns, cars, discount = np.zeros(len(position)), np.arange(len(position)), 1.0
    while len(cars):
        returns[cars] -= discount
        position, velocity, running = drive(position, velocity, rng)
        cars, discount = cars[running], discount * 0.99
    return states, returns.reshape(500, 100).mean(axis=1)


def test_mountain_car(server):
    run(server, sys.executable, "mountain_car.py")
    states, truth = mountain_car_values(np.random.default_rng(0))
    reply = server.http.post("/v1/sessions/mountain-car/predict", json={"columns": {"obs": states.tolist()}})
    error = np.sqrt(np.mean((reply.json()["values"] - truth) ** 2))
    print(f"RMSVE {error:.2f}; the best constant has {truth.std():.1f}")
    assert server.http.get("/v1/sessions/mountain-car").json()["steps"] == 50_000
    assert error <= 5.7


def test_off_policy(server):
    learned, exact = learned_and_exact(run(server, sys.executable, "off_policy.py"), rows=11)
    assert exact.max() > 0.5
    assert learned == pytest.approx(exact, abs=0.05)


def test_three_policies(server):
    learned, exact = learned_and_exact(run(server, sys.executable, "three_policies.py"), rows=3)
    assert (np.diff(exact) > 0.1).all()
    assert learned == pytest.approx(exact, abs=0.03)


@pytest.mark.skipif(not has_node_with_websocket(), reason="needs Node.js 20 or later")
def test_javascript(server):
    learned, exact = learned_and_exact(run(server, "node", "--experimental-websocket", "random_walk.mjs"), rows=5)
    assert exact == pytest.approx(np.arange(1, 6) / 6, abs=0.001)
    assert learned == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("language", "command"),
    [("javascript", ["node"]), ("octave", ["octave-cli", "--norc"]), ("r", ["Rscript"])],
)
def test_the_programs_in_the_docs(server, tmp_path, language, command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    if language == "r" and subprocess.run([*command, "-e", "library(httr)"], capture_output=True).returncode:
        pytest.skip("needs R's httr")
    page = (EXAMPLES.parent / "docs" / "languages.md").read_text(encoding="utf-8")
    program = tmp_path / "program.mjs"  # only Node minds the suffix
    program.write_text(page.split(f"```{language}\n")[1].split("```")[0], encoding="utf-8")
    assert run(server, *command, program) == "0.90\n"


def test_the_python_in_the_docs(server, tmp_path, monkeypatch):
    """A page's examples run in order, and may use what the earlier ones made."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TDSERVE_URL", server.url)
    monkeypatch.delenv("TDSERVE_TOKEN", raising=False)
    printed = {}
    for page in "README", "docs/default", "docs/predictions", "docs/signals", "docs/python":
        text = (EXAMPLES.parent / f"{page}.md").read_text(encoding="utf-8")
        printed[page] = []
        names = {"print": lambda *values, lines=printed[page]: lines.append(values[0])}
        for program in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            renamed = re.sub(r'(\.session\(\s*")', r"\1docs-", program)  # other tests have a "plant" too
            exec(compile(renamed, page, "exec"), names)

    assert printed["README"][0][0] == pytest.approx(21 + np.sin(100), abs=0.02)
    assert printed["docs/default"][0] == pytest.approx([-1, 0], abs=0.15)
    assert printed["docs/predictions"][1][0] == pytest.approx(2.9, abs=0.2)
    assert printed["docs/signals"][0] == pytest.approx([21] * 3, abs=2)
    assert printed["docs/python"][0] == pytest.approx(0.9, abs=0.01)
    assert printed["docs/python"][-1] == pytest.approx([-24, -16, -8, 0], abs=0.3)
