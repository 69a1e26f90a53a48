"""Write the samples of a new format: `python -m tests.formats.make`. Those of a released format never change.

They are one archive: a SQLite store and a PostgreSQL dump, each as a crash left it; each session's snapshot; and
`expected.json`, which has what the server said of each session then, and after it had learned more.
"""

import json
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tdserve.store.database import FORMAT
from tests.formats.dumps import run_postgres_tool
from tests.formats.sessions import CHANGES, LARGE, SETTINGS, message
from tests.postgres import Postgres
from tests.servers import Server


def call(server, method, name, route="", **request):
    return server.http.request(method, f"/v1/sessions/{name}{route}", **request).raise_for_status()


def post(server, name, body):
    return call(server, "POST", name, "/transitions", content=body).json()


def fill(server, large):
    """Give each journal a checkpoint, a record of a state and records of batches. Return each one's last messages."""
    for name, settings in SETTINGS.items():
        call(server, "PUT", name, json=settings)
        post(server, name, message(name, "a", 0, 20))
        post(server, name, message(name, "b", 0, 15))
        post(server, name, message(name, "c", 0, 5))  # whose trace only the checkpoint holds
    server.stop()
    server.start()
    for name, changes in CHANGES.items():
        query = {key: value for key, value in changes.items() if key == "prediction"}
        call(server, "PATCH", name, params=query, json={key: changes[key] for key in changes.keys() - query})
    last = {}
    for name in SETTINGS:
        post(server, name, message(name, "a", 1, 250))  # longer than a small state
        last[name] = [message(name, "b", 1, 3), message(name, "a", 2, 3)]
    for name, settings in large.items():
        call(server, "PUT", name, json=settings)
        post(server, name, message(name, "c", 0, 5))
        last[name] = [message(name, "b", 0, 3), message(name, "a", 0, 4)]
    for name, bodies in last.items():
        for body in bodies:
            post(server, name, body)
    return last


def look(server, name):
    """The description, and of the last prediction the weights and, unless it is large, the rest of the state."""
    description = call(server, "GET", name).json()
    query = {"prediction": description["predictions"][-1]["name"]} if "predictions" in description else {}
    seen = {"description": description, "query": query}
    seen["theta"] = call(server, "GET", name, "/weights", params={"dense": True, **query}).json()["theta"]
    if name in SETTINGS:
        seen["state"] = call(server, "GET", name, "/state", params=query).json()
    return seen


def write_sqlite(folder, scratch):
    with Server(store := scratch / "tdserve.db") as server:
        expected = {}
        for name, last in fill(server, LARGE).items():
            settings = (SETTINGS | LARGE)[name]
            expected[name] = {"settings": settings, "last": last, "before": look(server, name)}
            if "buffered-lstd" in str(expected[name]["before"]["description"]["config"]):  # it iterates in float32
                expected[name]["tolerance"] = 1e-4
            if name in SETTINGS:
                (folder / f"{name}.npz").write_bytes(call(server, "GET", name, "/snapshot").content)
        server.kill()
        with closing(sqlite3.connect(store)) as connection:
            connection.execute("VACUUM INTO ?", (str(folder / "store.sqlite"),))
        server.start()
        for name, session in expected.items():
            next_seqs = {"a": 3, "b": 2, "c": 1} if name in SETTINGS else dict.fromkeys("abc", 1)
            count = 12 if name in SETTINGS else 2
            session["next"] = [message(name, stream, seq, count) for stream, seq in next_seqs.items()]
            session["replies"] = [post(server, name, body) for body in session["next"]]
            session["after"] = look(server, name)
    (folder / "expected.json").write_text(json.dumps(expected))


def write_postgres(folder):
    with Postgres() as postgres, Server(url := postgres.new_database()) as server:
        fill(server, {})
        server.kill()
        (folder / "postgres.sql").write_text(run_postgres_tool("pg_dump", "--no-owner", url))


def main():
    target = Path(__file__).parent / str(FORMAT) / "sessions.tar.xz"
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        write_sqlite(Path(folder), Path(scratch))
        write_postgres(Path(folder))
        with tarfile.open(target, "x:xz") as archive:
            for file in sorted(Path(folder).iterdir()):
                archive.add(file, file.name)


if __name__ == "__main__":
    main()
