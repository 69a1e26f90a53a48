"""A real PostgreSQL server for tests."""

import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.servers import free_port

# Debian keeps the server's programs off the PATH.
PG_CTL = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)


class Postgres:
    """A server on a free loopback port, with its data in a temporary folder. It can be stopped and started again."""

    def __init__(self, **settings):
        self._settings = settings
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="tdserve-postgres-"))
        self._pid_file = self._folder / "data" / "postmaster.pid"
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--username=tdserve", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")

    def start(self):
        options = f"-c listen_addresses=127.0.0.1 -c port={self.port} -c unix_socket_directories=''"
        options += "".join(f" -c {name}={value}" for name, value in self._settings.items())
        self._run("pg_ctl", "start", "--log=server.log", f"--options={options}")
        return self

    def stop(self, mode="fast"):
        """Stop cleanly, or with mode "immediate" as a crash would."""
        self._run("pg_ctl", "stop", f"--mode={mode}")

    def new_database(self, *options):
        """Create an empty database, with these options of createdb, and give its URL."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        self._run("createdb", "--host=127.0.0.1", f"--port={self.port}", "--username=tdserve", *options, name)
        return f"postgresql://tdserve@127.0.0.1:{self.port}/{name}"

    @property
    def pid(self):
        return int(self._pid_file.read_text().split()[0])

    def _run(self, program, *arguments):
        command = [Path(PG_CTL).resolve().with_name(program), *arguments]
        result = subprocess.run(
            command, cwd=self._folder, env={"PGDATA": "data"}, user=self._user, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(f"{program} failed:\n{result.stdout}{result.stderr}")

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        if self._pid_file.exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)
