"""A seeded mix of everything that users do, checked against in-process learners."""

import signal
from dataclasses import dataclass, field

import numpy as np

from tdserve import Learner
from tests.server.common import (
    TILED,
    TRACED,
    WAYS,
    Session,
    as_columns,
    assert_agrees,
    assert_close,
    assert_refused,
    teach,
    walk,
)

SETTINGS = [TRACED, TILED | {"alpha": 0.02}, {"features": 3, "gamma": 0.9, "trace_decay": 0.5}]
SETTINGS += [{"algorithm": algorithm, "features": 3, "gamma": 0.9} for algorithm in ("tdc-ist", "ntd", "etd")]
SETTINGS += [{"algorithm": "l1td", "features": 3, "gamma": 0.9, "alpha": 0.05, "eta": 0.01}]


@dataclass
class Twin:
    """What a session should be. `past` is every call that made its learner, so a copy needs no snapshot."""

    settings: dict
    past: list = field(default_factory=list)
    sent: list = field(default_factory=list)  # the numbered messages that were answered, each with its form

    def __post_init__(self):
        self.learner = Learner(**self.settings)
        for action in self.past:
            action(self.learner)

    def do(self, action):
        self.past.append(action)
        return action(self.learner)

    def copy(self):
        return Twin(self.settings, self.past.copy(), self.sent.copy())

    def next_seq(self, stream):
        return sum(message["stream"] == stream for message, _ in self.sent)


class User:
    def __init__(self, server, seed):
        self.random, self.twins = np.random.default_rng(seed), {}
        self.sessions = [Session(server) for _ in range(5)]
        self.backups = []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def act(self):
        session = self.pick(self.sessions)
        actions = [self.learn] * 10 + [self.resend, self.send_bad] * 2
        actions += [self.reset, self.patch, self.back_up, self.restore, self.delete, self.check]
        if session in self.twins:
            self.pick(actions)(session, self.twins[session])
        else:
            twin = self.twins[session] = Twin(self.pick(SETTINGS))
            assert session.call("PUT", body=twin.settings).status_code == 201

    def message(self, twin):
        shape = (1, "obs") if "encoder" in twin.settings else ()
        transitions, stream = walk(self.random, self.pick([1, 1, 4, 40]), *shape), self.pick("abc")
        return transitions, {"stream": stream, "seq": twin.next_seq(stream)}

    def learn(self, session, twin):
        (transitions, envelope), way = self.message(twin), self.pick(WAYS)
        message = envelope | self.pick([{"transitions": transitions}, {"columns": as_columns(transitions)}])
        last = twin.do(lambda learner: teach(learner, transitions, envelope["stream"]))
        expected = {"applied": len(transitions), "steps": last.steps, "value": last.value, "td_error": last.td_error}
        assert_close(session.send([message], way)[0], expected)
        twin.sent.append((message, way))

    def resend(self, session, twin):
        for message, way in [self.pick(twin.sent)] if twin.sent else ():
            assert session.send([message], way) == [{"applied": 0, "duplicate": True, "steps": twin.learner.steps}]

    def send_bad(self, session, twin):
        transitions, envelope = self.message(twin)
        faulty = {"transitions": [*transitions, transitions[0] | {"rho": -1}]}
        ahead = {"transitions": transitions, "seq": envelope["seq"] + 1}
        refusals = session.send([envelope | faulty, envelope | ahead], self.pick(WAYS))
        assert_refused(refusals[0], 422)
        assert assert_refused(refusals[1], 409, "sequence")["expected"] == envelope["seq"]

    def reset(self, session, twin):
        session.ok("POST", "reset")
        twin.do(Learner.reset)

    def patch(self, session, twin):
        changes = {name: self.random.uniform(0.001, 0.02) for name in ("alpha", "eta") if name in twin.settings}
        session.ok("PATCH", body=changes)
        twin.do(lambda learner: learner.update(**changes))

    def back_up(self, session, twin):
        self.backups.append((session.snapshot(), twin.copy()))

    def restore(self, session, _):
        for snapshot, twin in [self.pick(self.backups)] if self.backups else ():
            session.ok("PUT", "snapshot", snapshot, replace=True)
            self.twins[session] = twin.copy()

    def delete(self, session, _):
        assert session.call("DELETE").status_code == 204
        del self.twins[session]

    def check(self, session, twin):
        assert session.call("PUT", body=twin.settings).status_code == 200
        assert_agrees(session, twin.learner)


def test_the_server_agrees_with_in_process_learners(durable):
    user = User(durable, seed=0)
    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        for _ in range(200):
            user.act()
        durable.stop(ending)
        durable.start()
        listed = {session["name"] for session in durable.http.get("/v1/sessions").json()["sessions"]}
        assert listed == {session.name for session in user.twins}
        for session, twin in user.twins.items():
            user.check(session, twin)
