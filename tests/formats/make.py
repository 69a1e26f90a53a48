"""Write the samples of a new format: `python -m tests.formats.make`. Those of a released format never change."""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from tdserve.store.database import FORMAT
from tests.servers import Server

DENSE = {"features": 3, "gamma": 0.9}
SESSIONS = {
    "traced": {**DENSE, "algorithm": "tdrc", "trace_decay": 0.7, "w_decay": "auto", "theta0": [1, 0, -1]},
    "scheduled": {**DENSE, "algorithm": "tdc-ist", "alpha": {"initial": 0.1, "offset": 9, "power": 1}, "eta": 0.01},
    "dual": {**DENSE, "algorithm": "tdc-rda", "features": ["a", "b", "c"]},
    "newton": {**DENSE, "algorithm": "ntd"},
    "sparse": {**DENSE, "eta": "auto"},
    "tiled": {
        "gamma": 0.9,
        "trace_decay": 0.5,
        "encoder": [{"type": "tiles", "low": [-2] * 3, "high": [2] * 3, "tilings": 2, "tiles": 2}],
    },
}


def message(name, seq, count):
    states = np.random.default_rng(seq).normal(size=(count + 1, 3)).round(2)
    field = "obs" if "encoder" in SESSIONS[name] else "phi"
    columns = {field: states[:-1], "reward": 3 * states[:-1, 0], f"{field}_next": states[1:]}
    return json.dumps({"stream": "s", "seq": seq, "columns": {k: column.tolist() for k, column in columns.items()}})


def main():
    """Each session's journal gets a checkpoint, a record of a state and a record of a batch."""
    folder, expected = Path(__file__).parent / str(FORMAT), {}
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, Server(store := Path(scratch, "tdserve.db")) as server:

        def post(name, body):
            server.http.post(f"/v1/sessions/{name}/transitions", content=body).raise_for_status()
            return server.http.get(f"/v1/sessions/{name}/state").json()["theta"]

        for name, settings in SESSIONS.items():
            server.http.put(f"/v1/sessions/{name}", json=settings).raise_for_status()
            post(name, message(name, 0, 20))
        server.stop()
        server.start()
        for name in SESSIONS:
            post(name, message(name, 1, 300))
            last = message(name, 2, 3)
            expected[name] = {"steps": 323, "last": last, "theta": post(name, last), "next": message(name, 3, 3)}
            (folder / f"{name}.npz").write_bytes(server.http.get(f"/v1/sessions/{name}/snapshot").content)
        server.kill()
        with closing(sqlite3.connect(store)) as connection:
            connection.execute("VACUUM INTO ?", (str(folder / "store.sqlite"),))
        server.start()
        for name, session in expected.items():
            session["theta_after_next"] = post(name, session["next"])
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
