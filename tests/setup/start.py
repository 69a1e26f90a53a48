"""`python -m tests.setup.start`: this Python runs a server on a file, which learns, is killed and comes back."""

import sys
import tempfile
from pathlib import Path

from tdserve_client import Client
from tests.servers import Server

with (
    tempfile.TemporaryDirectory() as folder,
    Server(Path(folder, "tdserve.db")) as server,
    Client(server.url) as client,
):
    session = client.session("newest", features=2, gamma=0.5)
    session.learn_many(phi=[[1, 0]] * 100, reward=[1] * 100, phi_next=[[1, 0]] * 100)
    server.kill()
    server.start()
    assert session.steps == 100 and abs(session.predict([1, 0]) - 2) < 0.1
    assert "Traceback" not in server.log(), server.log()
print("The server works on Python", sys.version)
