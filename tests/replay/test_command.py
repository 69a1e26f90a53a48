"""`tdserve replay` as a user runs it."""

import csv
import sys

import numpy as np
import pytest

from tdserve import Learner
from tdserve.cli import main
from tests.replay.logs import as_csv, moments

LEVELS = (20 + 5 * np.sin(np.arange(600) / 6)).round(2)
LOG = as_csv(time=moments(600), level=LEVELS)


@pytest.fixture
def replay(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds log.csv, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*options, text=LOG):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8")
        usual = [f"{name}={value}" for name, value in (("--target", "level"), ("--gamma", 0.9)) if name not in options]
        monkeypatch.setattr(sys, "argv", ["tdserve", "replay", "log.csv", *usual, *options])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


def test_it_reports_errors_and_writes_predictions_and_a_picture(replay, tmp_path):
    text = LOG.replace(",", ";").replace(".", ",").replace(";20,0\n", ";\n", 1)
    code, output, errors = replay("--out", "out.csv", "--plot", "plot.png", text=text)
    assert (code, errors) == (0, "")
    for start in ("Rows: 600", "tdserve", "persistence", "best moving average", "running mean"):
        assert f"\n{start}" in f"\n{output}"
    assert output.splitlines()[-1].startswith("Verdict: learning helps")

    first, *rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert first == {"row": "1", "value": "", "prediction": ""}
    assert [float(row["value"]) for row in rows] == LEVELS[1:].tolist()
    assert 15 < float(rows[-1]["prediction"]) < 25
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("levels", "verdict"),
    [
        ([5], "none"),
        ([5] * 50, "the target does not change"),
        (np.random.default_rng(0).standard_normal(2000).cumsum(), "learning adds little"),
    ],
)
def test_verdicts(replay, levels, verdict):
    code, output, _ = replay("--plot", "plot.svg", text=as_csv(level=levels))
    assert code == 0
    assert output.splitlines()[-1].startswith(f"Verdict: {verdict}")


def test_the_report_names_the_columns_used_and_ignored(replay, tmp_path):
    text = as_csv(level=range(20), pump=["ON", "OFF"] * 10, mode=["eco"] * 20, flow=range(20))
    assert "Inputs: 'pump', 'flow'. Ignored: 'mode'.\n" in replay(text=text.replace("\n", ",\n"))[1]
    assert "Inputs: 'pump'. Ignored: 'mode', 'flow'.\n" in replay("--input", "pump", text=text)[1]
    wide = as_csv(level=range(20), **{f"c{at}": ["eco"] * 20 for at in range(40)})
    assert "'c11' and 28 more.\n" in replay(text=wide)[1]

    code, _, errors = replay("--input", "pump", "--input", "mode", "--out", "out.csv", text=text)
    assert code == 1 and errors.endswith("in 'mode'\n")
    assert not (tmp_path / "out.csv").exists()


def test_several_targets_and_gammas_each_get_what_they_would_alone(replay, tmp_path):
    text = as_csv(time=moments(600), level=LEVELS, **{"=flow": np.roll(LEVELS, -3)})
    options = "--target", "=flow", "--target", "level", "--gamma", "0", "--gamma", "0.9"
    _, output, _ = replay(*options, "--out", "all.csv", "--plot", "plot.svg", text=text)
    _, alone, _ = replay("--out", "one.csv", text=text)
    assert output.endswith("'level', gamma 0.9\n" + alone.split("Ignored: none.\n")[1])
    assert output.count("Verdict") == 4
    header = (tmp_path / "all.csv").read_text().splitlines()[0]
    assert header == "row,'=flow,level,'=flow@1,'=flow@10,level@1,level@10"
    every, one = (np.loadtxt(tmp_path / name, delimiter=",", skiprows=1) for name in ("all.csv", "one.csv"))
    np.testing.assert_allclose(every[:, [0, 2, 6]], one, rtol=1e-9)


@pytest.mark.parametrize("zone", ["", "+05:30"])
def test_a_saved_session_goes_on_from_the_last_row(replay, tmp_path, zone):
    times, flows = [time.isoformat() + zone for time in moments(600)], np.roll(LEVELS, -3)
    text = as_csv(time=times, flow=flows, level=LEVELS, mode=["eco"] * 600)
    replay("--out", "out.csv", text=text)
    replay("--save", "saved.npz", text="".join(text.splitlines(keepends=True)[:501]))
    learner = Learner.load(tmp_path / "saved.npz")
    assert learner.config == {"signals": ["flow", "level"], "targets": ["level"], "horizons": [10]}
    live = learner.observe_many({"level": LEVELS[500:], "flow": flows[500:]}, time=times[500:])
    assert live[:, 0].tolist() == np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[500:, 2].tolist()


def test_the_key_of_a_pivoted_file_is_named(replay):
    text = as_csv(time=np.repeat(moments(300), 2), room=["north", "south"] * 300, level=LEVELS)
    output = replay(text=text)[1]
    assert "Targets: 'north', 'south'." in output
    assert "The file has a row for each 'room' and time" in output


def test_a_name_stays_text(replay, tmp_path):
    name = "[red]$\\x{$ \x1b[2J温度"
    code, output, _ = replay("--target", name, "--plot", "plot.png", text=LOG.replace("level", name))
    assert code == 0
    assert repr(name) in output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--gamma", "1"], "--gamma must be at least 0 and below 1"),
        (["--gamma", "nan"], "--gamma must be at least 0 and below 1"),
        (["--target", "time"], "line 2: '2024-01-11 06:00:00' in 'time' is not a number"),
        (["--time", "level"], "--time: '20.0' in 'level' is not a time"),
        (["--time", "level"], "for elapsed time, leave --time out"),
        (["--encoding", "klingon"], "no text encoding is named 'klingon'"),
        (["--separator", "comma"], "--separator"),
        (["--out", "log.csv"], "--out would overwrite the log"),
        (["--save", "log.csv"], "--save would overwrite the log"),
        ([f"--gamma=0.{digits}" for digits in range(10, 30)], "at most 16"),
        (["--out", "a.png", "--plot", "./a.png"], "--plot would overwrite --out"),
        (["--out", "absent/out.csv"], "cannot write absent/out.csv"),
        (["--out", "."], "not a regular file"),
        (["--plot", "plot.txt"], "must end in one of .png"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(replay, tmp_path, options, cause):
    code, output, errors = replay(*options)
    assert code != 0
    assert output == ""
    assert cause in errors
    assert errors.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]
    assert (tmp_path / "log.csv").read_text() == LOG


def test_a_link_to_the_log_is_not_overwritten(replay, tmp_path):
    (tmp_path / "link.csv").symlink_to("log.csv")
    assert "would overwrite the log" in replay("--out", "link.csv")[2]


def test_a_late_error_leaves_the_earlier_output_as_it_was(replay, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    _, _, errors = replay("--out", "out.csv", "--plot", "plot.png", text=as_csv(level=[*range(5000), "5 or 6"]))
    assert "line 5002" in errors
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "out.csv"]


def test_without_matplotlib_it_says_so_before_reading_the_rows(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    _, _, errors = replay("--plot", "plot.png", text=LOG + "not a time,5\n")
    assert "pip install matplotlib" in errors
