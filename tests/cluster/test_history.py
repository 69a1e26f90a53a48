"""Every kind of call, while nodes freeze and die and the database restarts: all answers must fit one history.

Each name has one caller, so its history is that caller's calls in order, each once. A Learner lives through that.
"""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import numpy as np

from tdserve import Learner
from tdserve_client import Client
from tests.cluster.work import AUTHORIZATION, TOKEN, assert_holds, transitions
from tests.server.common import as_columns

SETTINGS = {"features": 6, "gamma": 0.9, "algorithm": "td", "alpha": 0.05}
CALLS = ("learn", "read", "join", "update", "reset", "delete", "restore")


class Caller:
    """With `bare`, it changes its session as a script around curl would: with no key, and a short time-out."""

    def __init__(self, url, seed, folder, bare):
        self.name, self.made, self.learner = f"history-{seed}", Counter(), Learner(**SETTINGS)
        self.calling = threading.Lock()
        self._random, self._file, self._bare = random.Random(seed), folder / f"{seed}.npz", bare
        self._client = Client(url, TOKEN, retry_for=60, transport="http" if seed % 2 else "ws")
        self._http = httpx.Client(base_url=f"{url}/v1/sessions", headers=AUTHORIZATION, timeout=1)
        self._session = self._client.session(self.name, **SETTINGS)

    def run(self, stopping):
        with self._client, self._http:
            while not stopping.wait(0.05):
                call = self._random.choice(CALLS)
                with self.calling:
                    getattr(self, call)()
                    self.learn()  # which a late copy of the call would undo
                self.made[call] += 1

    def learn(self):
        columns = as_columns(transitions(5, seed=self._random.randrange(1000)))
        reply, expected = self._session.learn_many(**columns), self.learner.learn_many(**columns)
        assert reply.steps == expected.steps
        assert reply.duplicate or np.isclose(reply.value, expected.value)

    def read(self):
        np.testing.assert_allclose(self._session.weights().to_dense(), self.learner.weights().to_dense(), atol=1e-9)

    def join(self):
        if self._bare:
            self._repeat("PUT", json=SETTINGS)
        self._session = self._client.session(self.name, **({} if self._bare else SETTINGS))

    def update(self):
        alpha = self._random.uniform(0.001, 0.1)
        self.learner.update(alpha=alpha)
        answer = self._repeat("PATCH", json={"alpha": alpha}) if self._bare else self._session.update(alpha=alpha)
        assert (answer["config"]["alpha"], answer["steps"]) == (alpha, self.learner.steps)

    def reset(self):
        self.learner.reset()
        assert (self._repeat("POST", "/reset") if self._bare else self._session.reset())["steps"] == 0

    def delete(self):
        self._repeat("DELETE") if self._bare else self._session.delete()
        self.learner = Learner(**SETTINGS)
        self.join()

    def restore(self):
        self._session.save(self._file)
        self.learn()
        self.learner = Learner.load(self._file)
        if self._bare:
            self._repeat("PUT", "/snapshot?replace=true", content=self._file.read_bytes())
            self._session = self._client.session(self.name)
        else:
            self._session = self._client.load(self.name, self._file, replace=True)

    def _repeat(self, method, route="", **body):
        for _ in range(200):
            with suppress(httpx.TransportError):
                response = self._http.request(method, f"/{self.name}{route}", **body)
                if response.status_code != 503:
                    assert response.is_success or (method, response.status_code) == ("DELETE", 404), response.text
                    return response.json() if response.content else None
            time.sleep(0.2)
        raise AssertionError("the cluster never came back")


def test_answers_fit_one_history_through_freezes_kills_and_database_restarts(postgres, nodes, proxy, tmp_path):
    callers = [Caller(proxy.url, seed, tmp_path, bare=seed % 4 > 1) for seed in range(16)]
    chance, stopping = random.Random(0), threading.Event()

    def until_each_has_called(times):
        goals, deadline = [caller.made.total() + times for caller in callers], time.monotonic() + 60
        while any(caller.made.total() < goal for caller, goal in zip(callers, goals, strict=True)):
            assert time.monotonic() < deadline
            [run.result() for run in runs if run.done()]
            time.sleep(0.05)

    @contextmanager
    def between_calls():
        with ExitStack() as held:
            for caller in callers:
                held.enter_context(caller.calling)
            yield

    def freeze():
        """Between calls, so that the node wakes with calls of every kind, and no later one hides what they do."""
        with between_calls():
            nodes[0].process.send_signal(signal.SIGSTOP)
        try:
            until_each_has_called(2)
            with between_calls():
                nodes[0].process.send_signal(signal.SIGCONT)
                for node in nodes:
                    for caller in callers:
                        assert_holds(node, caller.name, caller.learner)
        finally:
            nodes[0].process.send_signal(signal.SIGCONT)

    def kill():
        nodes[1].kill()
        nodes[1].start()

    def crash_database():
        postgres.stop("immediate")
        postgres.start()

    with ThreadPoolExecutor(len(callers)) as threads:
        runs = [threads.submit(caller.run, stopping) for caller in callers]
        try:
            for fault in chance.sample([freeze, kill, crash_database], 3):
                until_each_has_called(3)
                time.sleep(chance.uniform(0, 0.1))
                fault()
            until_each_has_called(3)
        finally:
            stopping.set()
            [run.result() for run in runs]
    assert {call for caller in callers for call in caller.made} == set(CALLS)
    for caller in callers:
        assert_holds(proxy, caller.name, caller.learner)
