"""`python -m benchmarks [PART ...]`. Without a part, all but `wide`, which takes long."""

import importlib
import os
import subprocess
import sys

from benchmarks import peers

USUAL = ("service", "kernels", "predictions", "signals", "sparse", "scale")

parts = sys.argv[1:] or USUAL
if unknown := set(parts) - {*USUAL, "wide"}:
    sys.exit(f"there is no part {unknown.pop()}; there are {', '.join(USUAL)} and wide")
if peers.ISOLATED not in os.environ and (isolate := peers.isolation()):
    command = [*isolate, sys.executable, "-m", "benchmarks", *parts]
    sys.exit(subprocess.run(command, env={**os.environ, peers.ISOLATED: "1"}).returncode)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # everything is timed on one core
for part in parts:
    importlib.import_module(f"benchmarks.{part}").main()
