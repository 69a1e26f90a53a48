"""With given settings, each algorithm gives what an independent implementation gave."""

import json
from pathlib import Path

import pytest

from tdserve import Learner
from tests.learning.common import assert_close

ORACLES = sorted((Path(__file__).parents[1] / "oracles").glob("*.json"))


@pytest.mark.parametrize("path", ORACLES, ids=lambda path: path.stem)
def test_oracle(path):
    oracle = json.loads(path.read_text())
    learner = Learner(**oracle["session"])
    for transition in oracle["transitions"]:
        learner.learn(**transition)
    state = learner.state()
    for name, expected in oracle["expect"].items():
        assert_close(state[name if name in state else "u"], expected, oracle["tolerance"])
