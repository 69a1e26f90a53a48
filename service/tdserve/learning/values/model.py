"""Value functions, one or many: each piece of a batch is encoded once, then learned and scored by every group."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from tdserve.learning.algorithms.base import TD_ERROR, VALUE, Carry, NotFiniteError, Solution, linear_values
from tdserve.learning.diagnostics import report, tracking
from tdserve.learning.encoders import Encoder
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State, States, zeros
from tdserve.learning.model.model import Learned, Model, diverged
from tdserve.learning.values import checks, encoding, observations, regrouping
from tdserve.learning.values.groups import Group
from tdserve.learning.values.settings import ValueSettings
from tdserve_client.batch import NO_ROWS, TERMINATED, TRUNCATED, Batch, Rows
from tdserve_client.errors import Diverged, InvalidInput
from tdserve_client.inputs import check_rows

PIECE_ROWS, PIECE_ENTRIES = 2**14, 2**18  # a long batch goes in pieces, which stay in the cache from stage to stage
YOUNG_STEPS, SMALL_FEATURES = 10, 64  # up to both, `nonzero` solves, as the weights that replies use lag most then


class ValueModel(Model[ValueSettings]):
    def _adopt(self, states: States | None, steps: int) -> None:
        super()._adopt(states, steps)
        settings, first = self.settings, self.settings.groups[0].algorithm
        self._count = len(settings.places)
        self.until_pause = tracking.next_pause(steps) - steps
        self._solutions: dict[Group, tuple[int, Solution | None]] = {}  # each with the step count that it is for
        self._has_traces = any(group.variant.settings.trace_decay for group in settings.groups)
        self._checks_late = first.checks_dense_input and self._count == 1 and not settings.encoder

    def _start(self) -> None:
        for group in self.settings.groups:
            group.algorithm.start(self.states[group.learner])
            tracking.start(self.states[group.tracker])

    def _check(self, batch: Batch, stream: State) -> None:
        if batch.observed:
            checks.check_observations(batch, stream, self.settings)
        elif not self._checks_late or batch.tables or len(batch.phi.indptr):
            checks.check_transitions(batch, self.settings)

    def _explain(self, batch: Batch) -> None:
        if not batch.observed:
            checks.check_transitions(batch, self.settings)

    def _apply(self, batch: Batch, stream: State, each: bool) -> Learned:
        stepped = observations.steps_of(batch, stream) if batch.observed else None
        count, encoder = len(batch.outcomes), self.settings.encoder
        if stepped is None and count and observations.has_row(stream):
            observations.forget(stream)
        predictions = np.empty((count if each else 0, 2 * self._count))
        for start, stop in ((0, 1),) if count == 1 else self._pieces(count, batch.entries):
            piece = batch.part(start, stop, self.settings.spec.width)
            piece = self._encoded(piece, encoder) if encoder else piece
            if not each:  # only the last piece's are kept
                predictions = np.empty((stop - start, 2 * self._count))
            out = predictions[start:stop] if each else predictions
            if stepped is None:
                self._learn(piece, stream, out)
                continue
            for first, last in observations.runs(stepped[start:stop]):
                wanted = each or start + last == count
                self._observe(piece.part(first, last, self.settings.features), stream, out[first:last], wanted)
        return Learned(predictions, stepped)

    def _pieces(self, count: int, entries: int) -> Iterator[tuple[int, int]]:
        encoder = self.settings.encoder
        row_entries = 2 * encoder.active if encoder else entries // (count or 1)
        most = min(PIECE_ROWS, PIECE_ENTRIES // (row_entries + 2 * self._count) + 1)
        return ((start, min(start + most, count)) for start in range(0, count, most))

    def _learn(self, batch: Batch, stream: State, predictions: Floats) -> None:
        """Learn transitions of features, pausing wherever the diagnostics look at the weights."""
        count, groups = len(predictions), self.settings.groups
        while count > (room := self.until_pause):
            self._learn(batch.part(0, room, self.settings.features), stream, predictions[:room])
            batch, predictions, count = (
                batch.part(room, count, self.settings.features),
                predictions[room:],
                count - room,
            )
        for group in groups:
            view, own = group.view(batch), np.empty((count, 2 * len(group.members))) if len(groups) > 1 else predictions
            carry = group.algorithm.update(self.states[group.learner], view, self.steps, group.carry_of(stream), own)
            self.score(group, view, stream, carry, own)
            if own is not predictions:
                predictions[:, group.columns] = own
        self.advance(count)

    def score(self, group: Group, batch: Batch, stream: State, carry: Carry, predictions: Floats) -> None:
        """Follow a group's update: keep what it carries on, and take its predictions into the diagnostics."""
        scalars, indices, values = group.carry
        stream[scalars], stream[indices], stream[values] = carry
        tracked = self.states[group.tracker]
        tracking.track(tracked, batch, predictions, self.steps, stream[group.returns], group.algorithm.task)

    def advance(self, count: int) -> None:
        """Count transitions that every group has learned and scored, and that go no further than the next pause."""
        self.steps += count
        self.until_pause -= count
        if not self.until_pause:
            for group in self.settings.groups:
                tracking.pause(self.states[group.tracker], self.steps, group.algorithm, self.states[group.learner])
            self.until_pause = tracking.next_pause(self.steps) - self.steps

    def _observe(self, batch: Batch, stream: State, predictions: Floats, wanted: bool) -> None:
        """Learn observations of one episode. The last one's value costs a pass of its own, so it must be `wanted`."""
        count, k = len(predictions), self.settings.features
        is_blank = batch.blank is not None and bool(batch.blank[-1])
        rows, begins = batch.phi, not observations.has_row(stream)
        if begins:
            self._begin_episode(stream)
            observations.remember(stream, rows.part(0, 1, k))
            predictions[0, TD_ERROR::2] = np.nan
        if count > begins:
            following = rows.part(1, count, k) if begins else rows
            steps = replace(batch, phi=NO_ROWS, observed=False).part(begins, count, k)
            steps.phi, steps.phi_next = observations.pair_up(observations.last_row(stream), following, len(steps), k)
            self._learn(steps, stream, predictions[begins:])
            if count > 1:  # a row's value after the step to it is its value before the step from it
                predictions[:-1, VALUE::2] = predictions[1:, VALUE::2]
        last = rows.part(count - 1, count, k) if count > 1 else rows
        if is_blank:
            predictions[-1, VALUE::2] = 0.0
        elif wanted:
            predictions[-1, VALUE::2] = self.served_values(last)
        if is_blank or (count > begins and batch.outcomes.item(-1, TERMINATED) + batch.outcomes.item(-1, TRUNCATED)):
            observations.forget(stream)
        else:
            observations.remember(stream, last)

    def _begin_episode(self, stream: State) -> None:
        """Transitions may have left the stream within one."""
        for group in self.settings.groups:
            if tracking.is_in_episode(stream[group.returns]):
                stream.update(zeros(group.carry_arrays()))
                stream[group.returns].fill(0.0)

    def _encoded(self, batch: Batch, encoder: Encoder) -> Batch:
        encoded, clipped = encoding.encode(batch, encoder)
        for group in self.settings.groups if clipped else ():
            tracking.count_clipped(self.states[group.tracker], clipped)
        return encoded

    def _stream_growth(self, batch: Batch, stream: State | None) -> int:
        if not (batch.observed or self._has_traces):
            return 0
        settings, growth = self.settings, 0
        active = settings.encoder.active if settings.encoder else 0
        remembered = len(stream["row.values"]) if stream else 0
        if batch.observed:
            row = active or (len(batch.phi.values) if batch.phi.is_sparse else settings.features)
            growth = 12 * max(row - remembered, 0)
        added = remembered + (len(batch) * active or len(batch.phi.values))
        for group in settings.groups:
            if group.variant.settings.trace_decay:
                growth += 12 * min(added, settings.features - (len(stream[group.carry[1]]) if stream else 0))
        return growth

    def change(self, settings: ValueSettings) -> None:
        states = regrouping.model_states(self.states, self.settings, settings) if self.steps else None
        streams = {name: regrouping.stream_state(s.state, self.settings, settings) for name, s in self.streams}
        self._go_on_from(settings, states, self.steps, streams)

    def check_imported(self) -> None:
        streams = [stream.state for _, stream in self.streams]
        for stream in streams:
            observations.check_row(stream, self.settings.features)
        for group in self.settings.groups:
            carries = [group.carry_of(stream) for stream in streams]
            for _, indices, values in carries:
                if len(indices) != len(values) or (indices.view(np.uint32) >= self.settings.features).any():
                    raise ValueError("a trace has an index outside the features")
            group.algorithm.check(self.states[group.learner], carries)
            tracking.check(self.states[group.tracker], self.steps)

    def _solution(self, group: Group, may_lag: bool = False) -> Solution | None:
        """None where the weights that replies use are up to date."""
        steps, solution = self._solutions.get(group, (-1, None))
        if steps < 0 or self.steps > steps + (group.algorithm.lag(steps) if may_lag else 0):
            try:
                with np.errstate(all="ignore"):
                    solution = group.algorithm.solve(self.states[group.learner], self.steps)
            except NotFiniteError:
                raise diverged() from None
            self._solutions[group] = self.steps, solution
        return solution

    def served_values(self, row: Rows) -> Floats:
        """Of one row of features, by the weights that replies use."""
        return self._values(row, 1, fresh=False)

    def _values(self, rows: Rows, count: int, fresh: bool) -> Floats:
        """Of rows of features: rows x predictions."""
        groups = self.settings.groups
        if len(groups) == 1:
            return self._group_values(groups[0], rows, fresh)
        values = np.empty((count, self._count))
        for group in groups:
            values[:, group.positions] = self._group_values(group, rows, fresh)
        return values

    def _group_values(self, group: Group, rows: Rows, fresh: bool) -> Floats:
        algorithm, state = group.algorithm, self.states[group.learner]
        if solution := fresh and self._solution(group, may_lag=True):
            values = linear_values(rows, solution.theta[:, rows.indices] if rows.is_sparse else solution.theta)
        else:
            values = algorithm.values(state, rows)
        if bounds := algorithm.bounds(state):
            np.minimum(np.maximum(values, bounds[0], out=values), bounds[1], out=values)
        return values

    def predict(self, rows: Rows, name: str, fresh: bool, stderr: bool) -> tuple[Floats, Floats | None]:
        settings, encoder = self.settings, self.settings.encoder
        for method in (group.method for group in settings.groups if stderr and not group.method.has_stderr):
            detail = (
                f"{method.name} has no standard errors; blended-lstd has, which is the default up to 1,024 features"
            )
            raise InvalidInput("no_stderr", detail, "stderr")
        check_rows(rows, settings.spec, name)
        count = rows.length(settings.spec.width)
        if encoder:
            encoder.check(rows.values.reshape(-1, encoder.inputs), name)
        values = np.empty((count, self._count))
        errors = np.empty_like(values) if stderr else None
        with np.errstate(all="ignore"):
            for start, stop in self._pieces(count, len(rows.values) * (self._count if rows.is_sparse else 1)):
                piece = rows.part(start, stop, settings.spec.width)
                piece = encoder.encode(piece.values.reshape(-1, encoder.inputs))[0] if encoder else piece
                values[start:stop] = self._values(piece, stop - start, fresh or stderr)
                for group in settings.groups if errors is not None else ():
                    solution = self._solution(group, may_lag=True)
                    assert errors is not None and solution and solution.stderr
                    errors[start:stop, group.positions] = solution.stderr(piece)
        if not np.isfinite(values).all():
            raise diverged()
        return values, errors

    def theta(self, prediction: int) -> Floats:
        group, reward = self.settings.places[prediction]
        if self._count > 1 and self._solution(group) is None:  # so that reading each in turn copies them only once
            self._solutions[group] = self.steps, Solution(group.algorithm.weights(self.states[group.learner]))
        solution = self._solution(group)
        theta: Floats = solution.theta[reward].copy() if solution else self._served(group)[reward]
        return theta

    def _served(self, group: Group) -> Floats:
        return group.algorithm.weights(self.states[group.learner])

    def spreads(self) -> Floats:
        return report.spreads(self.states[self.settings.groups[0].tracker])

    def expose(self, prediction: int) -> dict[str, Floats]:
        group, reward = self.settings.places[prediction]
        return group.algorithm.expose(self.states[group.learner], self.steps, reward)

    def nonzero(self) -> int:
        used = np.zeros(self.settings.features, bool)
        for group in self.settings.groups:
            solution = None
            if self.steps < YOUNG_STEPS and self.settings.features <= SMALL_FEATURES:
                with suppress(Diverged):
                    solution = self._solution(group)
            used |= (solution.theta if solution else self._served(group)).any(0)
        return int(np.count_nonzero(used))

    def counts(self) -> dict[str, int]:
        return report.counts(self.states[self.settings.groups[0].tracker])

    def statuses(self) -> list[str]:
        found = {group: report.statuses(self.states[group.tracker], self.steps) for group in self.settings.groups}
        return [found[group][reward] for group, reward in self.settings.places]

    def diagnostics(self, prediction: int) -> dict[str, Any]:
        group, reward = self.settings.places[prediction]
        own = group.algorithm.report(self.states[group.learner], reward)
        return report.diagnostics(self.states[group.tracker], reward, self.steps) | {"set_aside": 0} | own

    def history(self, prediction: int) -> dict[str, Any]:
        group, reward = self.settings.places[prediction]
        return {"points": report.history(self.states[group.tracker], reward, self.steps)}
