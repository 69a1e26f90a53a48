"""PostgreSQL's own programs, for plain dumps."""

import subprocess
from pathlib import Path

from tests.postgres import PG_CTL


def run_postgres_tool(program, *arguments):
    command = [Path(PG_CTL).resolve().with_name(program), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
