import csv
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from tdserve import Learner, TdserveError
from tdserve.experiments.findings import figure, lower, summary
from tdserve.experiments.runs import Course, Runner
from tdserve_client.simulators import Chain, Star
from tests.servers import TDSERVE, clean_environment

PICTURES = ["figure1.png", "figure2.png", "figure3.png", "figure4.png", "preconditioning.png"]
DOCS = Path(__file__).parents[1] / "docs"


def reproduce(*arguments, command=TDSERVE):
    arguments = [*command, "reproduce", *map(str, arguments)]
    return subprocess.run(arguments, env=clean_environment(), capture_output=True, text=True, timeout=300)


def verdicts(page):
    return dict(re.findall(r"^\| (.+?) \| \**(holds|does not hold)\** \|", page.read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder and the output of one run."""
    out = tmp_path_factory.mktemp("reproduce") / "new" / "[bold]folder"
    done = reproduce("--out", out, "--seeds", 4)
    assert (done.returncode, done.stderr) == (0, "")
    return out, done.stdout


def test_writes_pictures_and_tables(results):
    out, printed = results
    assert sorted(path.name for path in out.iterdir()) == [*PICTURES, "results.csv", "results.md"]
    assert re.findall(r"\]\((.+)\)", (out / "results.md").read_text()) == PICTURES
    assert all(imread(out / name).std() > 0.05 for name in PICTURES)
    assert str(out) in printed
    for claim, verdict in verdicts(out / "results.md").items():
        assert re.search(f"^{verdict} +{re.escape(claim)}$", printed, re.MULTILINE)


def test_a_result_is_what_a_learner_reaches(results):
    errors = []
    for seed in range(4):
        chain = Chain(seed)
        learner = Learner(**chain.settings, algorithm="tdc-ist", alpha=0.01, beta=0.1, eta=0.001)
        learner.learn_many(**chain.episodes(2000))
        errors.append(chain.rmspbe(learner.weights().to_dense()))
    with (results[0] / "results.csv").open() as file:
        rows = {tuple(row[:3]): row[3:] for row in csv.reader(file)}
    written = list(map(float, rows["figure1", "final RMSPBE, beta 0.1", "TDC-IST"]))
    assert written == pytest.approx([np.mean(errors), min(errors), max(errors)])


def test_the_docs_give_the_verdicts_of_a_run(results):
    measured, documented = verdicts(results[0] / "results.md"), verdicts(DOCS / "experiments.md")
    assert list(measured) == list(documented)
    needs_more_seeds = ("LARS-TD is best (tuned", "Preconditioning the residual")
    depends_on_timing = "Every online method is faster"
    for claim, verdict in measured.items():
        assert verdict == documented[claim] or claim.startswith((*needs_more_seeds, depends_on_timing)), claim
    assert all((DOCS / "images" / name).is_file() for name in PICTURES)


def test_a_verdict_follows_the_numbers():
    row = {"a": np.array([1.0, 5.0]), "b": np.array([4.0, 4.0]), "c": np.array([9.0, 9.0]), "d": np.full(2, np.inf)}
    claim = lower("", row, [("a", "c"), ("a", "b"), ("a", "d")])
    assert (claim.holds, claim.evidence) == (True, "3 for a against 4 for b; lower in 1 of 2 seeds")
    claim = lower("", row, [("a", "b"), ("c", "b")])
    assert (claim.holds, claim.evidence) == (False, "9 for c against 4 for b; lower in 0 of 2 seeds")
    assert not lower("", row, [("b", "b")]).holds
    assert not lower("", row, [("a", "b"), ("d", "d")]).holds


@pytest.mark.filterwarnings("error")
def test_a_learner_that_overflows_is_a_result_and_a_bad_setting_is_not():
    course = Course(partial(Star, target="solid"), "steps", [0, 10, 20_000])
    curves = Runner(seeds=1).run("", course, {"td": {"algorithm": "td", "alpha": 10}})["td"]
    mean, _, _ = summary(curves.measures["RMSVE"])
    assert (figure(mean[0]), figure(mean[-1])) == ("5.32", "overflow")
    with pytest.raises(TdserveError, match="alpha"):
        Runner(seeds=1).run("", course, {"td": {"algorithm": "td", "alpha": -1}})


@pytest.mark.parametrize(
    ("out", "seeds", "cause"), [("new", 0, "--seeds"), ("file", 1, "is a file"), ("file/new", 1, "Not a directory")]
)
def test_bad_options_are_refused_before_any_work(tmp_path, out, seeds, cause):
    (tmp_path / "file").write_text("mine")
    done = reproduce("--out", tmp_path / out, "--seeds", seeds)
    assert (bool(done.returncode), done.stdout, len(done.stderr.splitlines())) == (True, "", 1)
    assert cause in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_without_matplotlib_it_says_how_to_get_it(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from tdserve.cli import main; main()"
    done = reproduce("--out", tmp_path / "new", command=[sys.executable, "-c", script])
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert done.stderr == "tdserve: reproduce needs matplotlib; install it with: pip install matplotlib\n"


def test_a_stopped_run_leaves_earlier_results_alone(tmp_path):
    (tmp_path / "figure1.png").write_text("earlier")
    command = [*TDSERVE, "reproduce", "--out", tmp_path, "--seeds", "4"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_environment(), **pipes) as process:
        next(line for line in process.stdout if line.startswith("Figure 2"))
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
