"""Sessions of signals: the rate and pauses of `observe`, and `tdserve replay` from the command line.

To time another version's replay beside this one's, set TDSERVE_OTHER to a checkout of it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from benchmarks.common import rate, table
from tdserve import Learner

HORIZONS = [1, 10, 100]
# Signals, whether they have times, and readings.
SESSIONS = [(2, False, 20_000), (2, True, 20_000), (24, False, 10_000), (24, True, 10_000), (100, True, 3000)]
SESSIONS += [(240, True, 2000), (500, True, 2000)]
LOGS = [(10_000, 1), (1_000_000, 1), (100_000, 8), (20_000, 300)]  # rows and numeric columns


def readings(count: int, signals: int) -> np.ndarray:
    """Each signal follows the one before it, a row late."""
    values = lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal((count, signals)), axis=0)
    values[1:, 1:] += values[:-1, :-1].copy()
    return values


def observing() -> None:
    row = table(
        f"Every signal at {len(HORIZONS)} horizons, in CPU time",
        *("signals", "timed", "readings/s, singly", "median", "99.9%", "worst", "readings/s, in one call"),
    )
    for signals, timed, count in SESSIONS:
        settings = {"signals": [f"s{at}" for at in range(signals)], "horizons": HORIZONS}
        values, times = readings(count, signals), 1.7e9 + 600.0 * np.arange(count) if timed else None
        Learner(**settings).observe_many(values[:100])  # loads the kernels
        learner, marks = Learner(**settings), [time.thread_time()]
        for reading, moment in zip(values, times.tolist() if timed else [None] * count, strict=True):
            learner.observe(reading, time=moment)
            marks.append(time.thread_time())
        pauses = [f"{pause * 1e3:.3g} ms" for pause in np.percentile(np.diff(marks), [50, 99.9, 100])]
        started = time.thread_time()
        Learner(**settings).observe_many(values, time=times)
        together = count / (time.thread_time() - started)
        row(signals, "yes" if timed else "no", rate(count / (marks[-1] - marks[0])), *pauses, rate(together))


def replay_cost(checkout: Path, log: Path) -> str:
    command = [sys.executable, "-m", "tdserve", "replay", log, "--target=s0", "--gamma=0.9", "--out", f"{log}.out"]
    path = os.pathsep.join(str(checkout / folder) for folder in ("service", "clients"))
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def write_log(path: Path, rows: int, columns: int) -> None:
    """In parts, as a command's peak memory counts that of the process that started it."""
    random, level = np.random.default_rng(0), np.zeros(columns)
    with path.open("w") as file:
        print("time", *(f"s{at}" for at in range(columns)), sep=",", file=file)
        for start in range(0, rows, 1000):
            walks = level + random.standard_normal((1000, columns)).cumsum(axis=0)
            times, level = np.datetime64("2024-01-01T00:00:00") + 60 * np.arange(start, start + 1000), walks[-1]
            for moment, values in zip(times.astype(str), walks.round(2).tolist(), strict=True):
                print(moment, ",".join(map(str, values)), sep=",", file=file)


def replaying() -> None:
    checkouts = {"this version": Path(__file__).parents[1]}
    if other := os.environ.get("TDSERVE_OTHER"):
        checkouts["the other"] = Path(other)
    row = table("Replay of random walks with --out: CPU time and peak memory", "rows", "columns", *checkouts)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        write_log(log, 1000, 2)
        for checkout in checkouts.values():
            replay_cost(checkout, log)  # compiles the kernels
        for rows, columns in LOGS:
            write_log(log, rows, columns)
            row(f"{rows:,}", columns, *(replay_cost(checkout, log) for checkout in checkouts.values()))


def main() -> None:
    replaying()
    observing()
