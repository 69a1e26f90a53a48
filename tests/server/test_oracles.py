"""Other people's implementations give the expected results; the server must reach them however the data arrives."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

from tests.server.common import WAYS, Session, assert_close, raw

ORACLES = sorted((Path(__file__).parents[1] / "oracles").glob("*.json"))


def sparse_batch(oracle, binary):
    transitions, settings = oracle["transitions"], oracle["session"]
    defaults = {"reward": None, "rho": 1, "gamma": settings["gamma"], "terminated": False, "truncated": False}
    spell = raw if binary else lambda values, dtype: np.asarray(values, dtype).tolist()
    columns = {
        field: spell([t.get(field, default) for t in transitions], "u1" if default is False else "<f8")
        for field, default in defaults.items()
    }
    for field in ("phi", "phi_next"):
        rows = csr_array([t.get(field, [0] * settings["features"]) for t in transitions])
        columns[field] = {
            "indptr": spell(rows.indptr, "<i4"),
            "indices": spell(rows.indices, "<i4"),
            "values": spell(rows.data, "<f8"),
        }
    return {"columns": columns}


@pytest.mark.parametrize("path", ORACLES, ids=lambda path: path.stem)
def test_oracle(server, path):
    oracle = json.loads(path.read_text())
    transitions, expected = oracle["transitions"], oracle["expect"]
    if oracle["session"]["algorithm"] in ("gtd", "gtd-ist"):
        expected["u"] = expected.pop("w")
    in_posts = [*transitions[:3], transitions[3:20], {"transitions": transitions[20:]}]
    for way in WAYS:
        for messages in (in_posts if way.startswith("post") else transitions, [sparse_batch(oracle, "msgpack" in way)]):
            session = Session(server, **oracle["session"])
            replies = session.send(messages, way)
            assert sum(reply["applied"] for reply in replies) == replies[-1]["steps"] == len(transitions)
            state = session.get("state")
            assert_close({name: state[name] for name in expected}, expected, oracle["tolerance"], way)
