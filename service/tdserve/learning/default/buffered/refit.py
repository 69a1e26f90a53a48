"""A solve: for each reward, judge its lanes on the rows since the last, refine them, and blend them into weights.

A reward's weights are a base plus a blend of lanes. The base is theta0 until rows are given up, because the buffer is
full or because they are from before a change; then it takes what they taught.
"""

import numpy as np

from tdserve.learning.algorithms.base import NotFiniteError, Task
from tdserve.learning.default.buffered import judge, lanes, schedule
from tdserve.learning.default.buffered.operators import Matrix
from tdserve.learning.default.buffered.schedule import BEHIND, FALSE_ALARMS, FIRST, LANE_FEATURES, ONSET, SINCE, SOLVED
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import LANES, Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State

KEPT_CHANGES = 16
FEWEST_DROPPED = 512  # rows; fewer are soon outweighed, and luck often favours the latest of so few
PART_FEATURES = 2**18


def arrays(features: int, most_features: int, rewards: int) -> dict[str, ArraySpec]:
    """The large ones are replaced by a solve and never written to."""
    held = min(features, most_features)
    return {
        "theta": ArraySpec((rewards, features), reward_axis=0, append_only=True),
        "base": ArraySpec((features, rewards), grows=True, reward_axis=1, append_only=True),  # empty for theta0
        "lanes": ArraySpec(
            (held, rewards, LANES), grows=True, reward_axis=1, append_only=True
        ),  # weights less the base
        "lane_features": ArraySpec((held, rewards), np.int32, grows=True, reward_axis=1, append_only=True),
        "lanes_elsewhere": ArraySpec((rewards, LANES), reward_axis=0),  # of any other feature
        "evidence": ArraySpec((rewards, *judge.SHAPE), reward_axis=0),
        "expected": ArraySpec((rewards, LANES), reward_axis=0),  # the blend to take without evidence
        "changes": ArraySpec((rewards, KEPT_CHANGES), np.int64, reward_axis=0),  # in transitions, after zeros
    }


class Refit:
    """It reads the buffer's first `rows`, which do not change, and copies the rest of what it needs at once."""

    def __init__(self, task: Task, state: State, rows: int, transitions: int, effort: int, *, closing: bool) -> None:
        self._effort = effort
        self._task, self._rows, self._transitions, self._closing = task, rows, transitions, closing
        self._old = {**state, "counts": state["counts"].copy()}
        self.new = {
            name: state[name].copy() for name in ("marks", "lanes_elsewhere", "evidence", "expected", "changes")
        }
        self._matrix: Matrix | None = None
        self._bases: dict[int, Floats] = {}
        self._lanes: dict[int, tuple[Ints, Floats]] = {}

    def run(self, rewards: list[int], longest_wait: int) -> Work[State]:
        """Return the arrays that change."""
        old, marks = self._old, self.new["marks"]
        theta = self.new["theta"] = np.empty_like(old["theta"])
        for reward in sorted(range(len(theta)), key=lambda reward: marks[reward, FIRST]):
            if reward in rewards and marks[reward, FIRST] < self._rows:
                yield from self._fit(reward, theta[reward])
                schedule.plan_next(marks[reward], self._rows, longest_wait)
            else:
                theta[reward] = old["theta"][reward]
        self._matrix = None
        yield from self._gather()
        return self.new

    def _fit(self, reward: int, theta: Floats) -> Work[None]:
        new, marks = self.new, self.new["marks"][reward]
        matrix = yield from self._matrix_from(marks[FIRST])
        x, base = self._old_lanes(reward, matrix), self._base_columns(reward, matrix)
        yield
        fresh = yield from judge.weigh(matrix, x, base, matrix.rewards(reward), marks[SOLVED])
        evidence = judge.pooled(new["evidence"][reward], fresh)
        rows = self._rows - marks[FIRST]
        expected = new["expected"][reward] * rows / (rows + marks[BEHIND])
        mix = judge.blend(evidence, expected, with_base=marks[BEHIND] > 0)
        if marks[SINCE] > marks[FIRST] + FEWEST_DROPPED and judge.shows_change(fresh):
            self._bases[reward] = np.empty_like(theta)
            yield from self._write(self._bases[reward], self._old_base(reward), matrix, x[:, [lanes.RECENT]])
            self._expect(reward, mix)
            marks[[FIRST, ONSET, BEHIND, FALSE_ALARMS]] = marks[SINCE], 0, 0, 0
            new["changes"][reward] = np.r_[new["changes"][reward, 1:], self._transitions]
            matrix = yield from self._matrix_from(marks[FIRST])
            x, base = np.zeros((len(matrix.columns.factors), LANES)), self._base_columns(reward, matrix)
            evidence, mix = np.zeros_like(evidence), new["expected"][reward]
        yield
        marks[SINCE] = schedule.recent_rows(marks, self._rows)
        system = lanes.System(matrix, marks[SINCE], self._task.settings.trace_decay)
        yield from system.prepare()
        entries = matrix.block.size // 4 + len(matrix.rare[1]) + 4 * matrix.count
        x = yield from system.refine(x, base, matrix.rewards(reward), lanes.iterations(entries, len(x), self._effort))
        yield from self._write(theta, self._base(reward), matrix, x @ mix[:, None])
        self.mix = mix
        if self._closing:
            self._expect(reward, mix)
            marks[BEHIND] = (self._rows - marks[FIRST]) / max(mix.sum(), 1e-3)
        else:
            weights, new["lanes_elsewhere"][reward] = matrix.columns.to_weights(x)
            self._lanes[reward], new["evidence"][reward] = (matrix.columns.features, weights), evidence

    def _matrix_from(self, first: int) -> Work[Matrix]:
        if self._matrix is None or self._matrix.first != first:
            self._matrix = Matrix(self._old, int(first), self._rows)
            task = self._task
            yield from self._matrix.build(task.features, task.unit_scale() if task.unit_scale else None)
        return self._matrix

    def _old_lanes(self, reward: int, matrix: Matrix) -> Floats:
        old, held = self._old, self._old["marks"][reward, LANE_FEATURES]
        weights = np.tile(old["lanes_elsewhere"][reward], (len(matrix.columns.factors), 1))
        weights[matrix.columns.of_feature[old["lane_features"][:held, reward]]] = old["lanes"][:held, reward]
        return matrix.columns.from_weights(weights[1:])

    def _old_base(self, reward: int) -> Floats:
        if len(self._old["base"]):
            return self._old["base"][:, reward]
        return self._task.theta0 if len(self._task.theta0) else np.broadcast_to(0.0, self._task.features)

    def _base(self, reward: int) -> Floats:
        return self._bases[reward] if reward in self._bases else self._old_base(reward)

    def _base_columns(self, reward: int, matrix: Matrix) -> Floats:
        return matrix.columns.from_weights(self._base(reward)[matrix.columns.features, None])

    def _expect(self, reward: int, mix: Floats) -> None:
        """What suited the rows that are given up is expected to suit the next."""
        steady = mix * (np.arange(LANES) != lanes.RECENT)
        steady[lanes.STEADY] += mix[lanes.RECENT]
        if steady.sum() > 0:
            self.new["expected"][reward] = steady / steady.sum()

    def _write(self, out: Floats, base: Floats, matrix: Matrix, x: Floats) -> Work[None]:
        weights, elsewhere = matrix.columns.to_weights(x)
        if not (np.isfinite(weights).all() and np.isfinite(elsewhere).all()):
            raise NotFiniteError
        for part in parts(len(out), PART_FEATURES):
            np.add(base[part], elsewhere[0], out[part])
            yield
        out[matrix.columns.features] = base[matrix.columns.features] + weights[:, 0]

    def _gather(self) -> Work[None]:
        """Put the rewards' new bases and lanes into arrays, beside those of the rewards that were not solved."""
        old, new, marks = self._old, self.new, self.new["marks"]
        if self._closing:
            new["base"] = np.ascontiguousarray(new["theta"].T)
            new["lanes_elsewhere"][:] = new["evidence"][:] = marks[:, LANE_FEATURES] = 0
            marks[:, schedule.DUE] -= self._rows
            marks[:, [FIRST, SOLVED, SINCE, schedule.RISING, ONSET, FALSE_ALARMS]] = 0
        elif self._bases:
            new["base"] = np.column_stack([self._base(reward) for reward in range(len(marks))])
        for reward, (features, _) in self._lanes.items():
            marks[reward, LANE_FEATURES] = len(features)
        shape = (marks[:, LANE_FEATURES].max(), len(marks))
        new["lane_features"], new["lanes"] = np.zeros(shape, np.int32), np.zeros((*shape, LANES))
        for reward, held in enumerate(marks[:, LANE_FEATURES]):
            kept = old["lane_features"][:held, reward], old["lanes"][:held, reward]
            new["lane_features"][:held, reward], new["lanes"][:held, reward] = self._lanes.get(reward, kept)
            yield
