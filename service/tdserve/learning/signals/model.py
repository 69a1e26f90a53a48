"""A session of signals."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State, States
from tdserve.learning.model.model import Learned, Model
from tdserve.learning.signals import blend, features, schedule, solves, stages, tracking
from tdserve.learning.signals.screening.records import STEP
from tdserve.learning.signals.settings import SignalSettings
from tdserve_client.batch import NO_VALUES, Batch, Rows
from tdserve_client.errors import InvalidInput
from tdserve_client.inputs import check

KERNEL_ARRAYS = -2  # all of a session's but the sums


class Screened(Learned, kw_only=True):
    """What a batch of readings gave, with what was made of each."""

    statuses: NDArray[np.int8]  # by reading and signal
    links: NDArray[np.int32]  # how each stands to the one before


class SignalModel(Model[SignalSettings]):
    def _adopt(self, states: States | None, steps: int) -> None:
        super()._adopt(states, steps)
        layout = self._layout = self.settings.layout
        self._session = layout.session(self.states["signals"])
        scratch = np.zeros(layout.signals, STEP), np.zeros(blend.SHARED + layout.shared_fits), np.zeros(4, np.int32)
        self._fixed = layout.targets, layout.gammas, layout.horizons, *scratch

    def _start(self) -> None:
        state, layout = self.states["signals"], self.settings.layout
        layout.widen(state, 0, layout.narrow)
        state["chosen"].fill(-1)
        state["tally"].view(tracking.TALLY)["next_solve"] = schedule.rows_to_next_round(0, layout)

    def _check(self, batch: Batch, stream: State) -> None:
        if not batch.observed or batch.phi.is_sparse:
            raise InvalidInput("unknown_field", "a session of signals takes only readings: send observe", "phi")
        if not stages.is_sound(batch.phi.values, batch.outcomes):
            check(batch, self.settings.spec, np.ones(len(batch), bool))

    def _apply(self, batch: Batch, stream: State, each: bool) -> Screened:
        layout, count, row = self._layout, len(batch.outcomes), 0
        readings = batch.phi.values.reshape(count, layout.signals)
        if batch.blank is not None:
            readings = np.where(batch.blank[:, None], np.nan, readings)
        times = NO_VALUES if batch.times is None else batch.times
        out = np.empty((count if each else min(count, 1), *layout.grid, 2))
        statuses, links = np.empty((count, layout.signals), np.int8), np.empty(count, np.int32)
        given = readings, times, batch.outcomes, out, statuses, links
        while row < count:
            session = self._session
            own = layout.stream(stream, len(session.products))
            arguments: tuple[Any, ...] = (*session[:KERNEL_ARRAYS], *own, *self._fixed, *given, row)
            row, stop = stages.advance(*arguments)
            if stop == stages.DUE:
                schedule.do_what_is_due(session, layout)
            elif stop == stages.NEEDS_CALENDAR:
                layout.widen(self.states["signals"], layout.narrow, layout.wide)
                self._session = layout.session(self.states["signals"])
        self.steps = int(self.states["signals"]["tally"].item(tracking.STEPS))
        predictions = out.reshape(len(out), 2 * layout.grid[0] * layout.grid[1])
        return Screened(predictions, np.sign(links), statuses=statuses, links=links)

    def _stream_growth(self, batch: Batch, stream: State | None) -> int:
        width = len(self._session.products) if batch.times is None else self._layout.wide
        return 8 * max(len(self._layout.horizons) * width - (len(stream["trace"]) if stream else 0), 0)

    def shift_times(self, seconds: float) -> None:
        """The times so far were a wall clock's, which is so far ahead of those to come."""
        self._session.tally["zone"] = seconds
        for _, stream in self.streams:
            self._layout.stream(stream.state, len(self._session.products)).clock["time"] -= seconds
        self.restore(self.states, self.steps)

    def check_imported(self) -> None:
        session, width = self._session, len(self._session.products)
        tally = session.tally[0]
        counts = [tally[name] for name in tracking.COUNTS]
        if not all(0 <= count <= 2**53 and count.is_integer() for count in counts):
            raise ValueError("a count is not a whole number")
        if tally["waiting"] >= self._layout.capacity or tally["steps"] != self.steps:
            raise ValueError("its counts disagree")
        if session.chosen.max() >= width:
            raise ValueError("a chosen feature is not among the features")
        lengths = {len(self._layout.horizons) * size for size in (0, self._layout.narrow, width)}
        if any(len(stream.state["trace"]) not in lengths for _, stream in self.streams):
            raise ValueError("a stream's trace has the wrong length")

    def _place(self, prediction: int) -> tuple[int, int]:
        """Its target and horizon."""
        return divmod(prediction, len(self._layout.horizons))

    def _shares(self, place: tuple[int, int]) -> Floats:
        forecasts, horizon = blend.SHARED + self._layout.shared_fits, self._layout.horizons[place[1]]
        return np.array(blend.shares(self._session.losses[place], forecasts, horizon))

    def theta(self, prediction: int) -> Floats:
        """The blend of the forecasts as it stands, as weights for the offset from the target's level."""
        session, place = self._session, self._place(prediction)
        shares = self._shares(place)
        theta, chosen = np.zeros(self.settings.features), session.chosen[place]
        theta[: len(session.products)] = shares[blend.SHARED :] @ session.shared_weights[place]
        theta[chosen[chosen >= 0]] += (shares[blend.SMALL : blend.SHARED] @ session.small_weights[place])[chosen >= 0]
        if session.losses[place][blend.SCORED]:
            theta[(self._layout.targets[place[0]] + 1) * features.AVERAGES - 1] -= shares[blend.MEAN]
        return theta

    def spreads(self) -> Floats:
        products, bias = self._session.products, self._layout.narrow - 1
        rows, spreads = max(products[bias, bias], 1.0), np.zeros(self.settings.features)
        spreads[: len(products)] = np.sqrt(np.maximum(products.diagonal() / rows - (products[bias] / rows) ** 2, 0.0))
        return spreads

    def expose(self, prediction: int) -> dict[str, Floats]:
        return {"shares": self._shares(self._place(prediction))}

    def predict(self, rows: Rows, name: str, fresh: bool, stderr: bool) -> tuple[Floats, Floats | None]:
        detail = "a session of signals predicts from a stream's past: send observe, whose reply has the predictions"
        raise InvalidInput("unknown_field", detail, self.settings.spec.row_field)

    def nonzero(self) -> int:
        session = self._session
        used = np.asarray(session.shared_weights.any(axis=(0, 1, 2)))
        used[session.chosen[session.small_weights[:, :, solves.SMALL_FITS - 1] != 0]] = True
        return int(np.count_nonzero(used))

    def counts(self) -> dict[str, int]:
        tally = self._session.tally[0]
        return {name: int(tally[name]) for name in ("episodes", "truncated", "set_aside", "jumps", "holes")}

    def statuses(self) -> list[str]:
        session = self._session
        settled = tracking.have_settled(session.curves, session.losses, self._layout.horizons, self.steps)
        return ["converged" if has else "learning" if self.steps else "new" for has in settled.ravel().tolist()]

    def diagnostics(self, prediction: int) -> dict[str, Any]:
        return tracking.errors(self._session.losses[self._place(prediction)])

    def history(self, prediction: int) -> dict[str, Any]:
        session, (target, horizon) = self._session, self._place(prediction)
        added, gamma = int(session.tally["shown_rows"][0]), self._layout.gammas[horizon]
        return {
            "points": tracking.points(session.curves[:, target, horizon], session.losses[target, horizon], self.steps),
            "recent": tracking.recent(session.recent[:, target], added, horizon, gamma),
        }
