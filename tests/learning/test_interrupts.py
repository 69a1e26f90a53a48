"""Ctrl-C in a call that replaces a learner's state."""

import copy
from functools import partial

import pytest

from tdserve import Learner
from tests.learning.test_learner import ROWS, interrupted_at

CALLS = {"reset": Learner.reset, "update": partial(Learner.update, alpha=0.3, prediction="b")}


@pytest.mark.parametrize("call", CALLS)
def test_it_leaves_the_call_whole_or_undone(call):
    listed = [{"name": "a"}, {"name": "b"}]
    begun = Learner(features=4, gamma=0.9, algorithm="td", alpha=0.1, trace_decay=0.9, predictions=listed)
    begun.observe_many(ROWS[:5], 1)

    def outcome(learner):
        return learner.observe_many(ROWS[5:8], 1).tolist(), learner.steps, learner.config

    CALLS[call](whole := copy.deepcopy(begun))
    expected, line = (outcome(whole), outcome(copy.deepcopy(begun))), 1
    while interrupted_at(line, partial(CALLS[call], learner := copy.deepcopy(begun))):
        assert outcome(learner) in expected, line
        line += 7
    assert line > 50
