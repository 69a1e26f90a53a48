"""The programs in the pages on the interface run as they are printed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import clean_environment

DOCS = Path(__file__).parents[2] / "docs"


def run(server, page, language, command, file):
    program = (DOCS / page).read_text(encoding="utf-8").split(f"```{language}\n")[1].split("```")[0]
    file.write_text(program.replace("http://127.0.0.1:8000", server.url), encoding="utf-8")
    environment = clean_environment(TDSERVE_URL=server.url)
    finished = subprocess.run([command, file], env=environment, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_java_with_its_default_client(server, tmp_path):
    assert run(server, "languages.md", "java", "java", tmp_path / "Learn.java") == "0.90\n"


def test_raw_columns_on_the_socket(server, tmp_path):
    assert run(server, "streaming.md", "python", sys.executable, tmp_path / "program.py") == "0.90\n"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(server, tmp_path):
    output = run(server, "api.md", "sh", "sh", tmp_path / "program.sh")
    created, *replies, predicted = json.loads(f"[{output.replace('}{', '},{')}]")
    assert [created["steps"], *(reply["steps"] for reply in replies)] == [0, 0, 1, 2]
    assert 0 < predicted["value"] < 1.5
