"""The Prometheus metrics. They are plain counts, gathered only when asked for."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tdserve.sessions.directory import Directory
from tdserve.sessions.messages import Answer
from tdserve_client.errors import TdserveError

NAMED_SESSIONS = 20  # only so many, those with the most steps, have series of their own


class Metrics(Collector):
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.sockets = 0
        self._messages = self._duplicates = 0
        self._refusals: Counter[str] = Counter()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count(self, answers: Sequence[Answer]) -> None:
        self._messages += len(answers)
        for answer in answers:
            if isinstance(answer, TdserveError):
                self._refusals[answer.code] += 1
            elif answer.duplicate:
                self._duplicates += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        directory = self._directory
        yield CounterMetricFamily("tdserve_transitions", "Transitions learned and stored.", directory.node.transitions)
        yield CounterMetricFamily("tdserve_messages", "Messages of transitions answered.", self._messages)
        yield CounterMetricFamily("tdserve_duplicates", "Messages recognised as resent.", self._duplicates)
        refusals = CounterMetricFamily("tdserve_refusals", "Messages refused, by error code.", labels=["code"])
        for code, count in self._refusals.items():
            refusals.add_metric([code], count)
        yield refusals
        yield GaugeMetricFamily("tdserve_sockets", "Open WebSockets.", self.sockets)
        yield GaugeMetricFamily("tdserve_memory_bytes", "Memory set aside for sessions.", directory.limits.used)
        yield GaugeMetricFamily("tdserve_memory_limit_bytes", "The --max-memory option.", directory.limits.max_memory)
        yield GaugeMetricFamily(
            "tdserve_budget_bytes", "Memory for messages, replies and solves.", directory.budget.used
        )
        yield GaugeMetricFamily("tdserve_budget_waiting", "Work that waits for such memory.", directory.budget.waiting)

        held = {name: session.stored.steps for name, session in directory.held.items() if session.stored}
        statuses = Counter(directory.held[name].status for name in held)
        sessions = GaugeMetricFamily("tdserve_sessions", "Sessions in memory, by status.", labels=["status"])
        for status in ("new", "learning", "converged", "diverged"):
            sessions.add_metric([status], statuses[status])
        yield sessions
        steps = GaugeMetricFamily("tdserve_session_steps", "Steps of the longest-running sessions.", labels=["session"])
        for name in heapq.nlargest(NAMED_SESSIONS, held, key=held.__getitem__):
            steps.add_metric([name], held[name])
        yield steps
