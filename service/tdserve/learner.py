"""The server's learner, in-process."""

import io
import os
import threading
from typing import Any, Self

import numpy as np
from msgspec import UNSET

from tdserve.formats import snapshot
from tdserve.learning import diagnostics
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model import queries
from tdserve.learning.model.model import Model
from tdserve.learning.model.streams import DEFAULT_STREAM, check_stream_name
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.wire import messages
from tdserve_client.batch import Batch
from tdserve_client.errors import TdserveError
from tdserve_client.files import whole_file
from tdserve_client.results import Reply, Weights

__all__ = ["Learner", "TdserveError"]


class Learner:
    """A learner with the settings of a session. A refusal raises TdserveError and changes nothing.

    A row is a list, a NumPy array, a SciPy sparse row or {"indices": ..., "values": ...}. With an encoder, the rows
    are raw observations, and may be named `obs` and `obs_next`.
    """

    def __init__(self, **settings: Any) -> None:
        plan = ResolvedSettings(settings)
        plan.check_size()
        self._adopt(Model(plan))

    def learn(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = 1.0, terminated: Any = False,
        truncated: Any = False, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
        stream: str = DEFAULT_STREAM,
    ) -> Reply:  # fmt: skip
        """Learn from one transition. Traces are kept apart for each `stream`."""
        phi, phi_next, obs, obs_next = self._rows(phi, phi_next, obs, obs_next)
        reward, gamma = UNSET if reward is None else reward, UNSET if gamma is None else gamma
        transition = messages.Transition(reward, phi, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        return self._learn(messages.from_transitions((transition,), self._model.plan.layout, messages.ONE), stream)[0]

    def learn_many(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = None, terminated: Any = None,
        truncated: Any = None, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
        stream: str = DEFAULT_STREAM,
    ) -> Reply:  # fmt: skip
        """Learn from transitions in order, all or none. One number may stand for a column of rho, gamma or a flag."""
        rows = self._rows(phi, phi_next, obs, obs_next)
        batch = self._columns(reward, rho=rho, terminated=terminated, truncated=truncated, gamma=gamma, rows=rows)
        return self._learn(batch, stream)[0]

    def predict_and_learn(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, *, obs: Any = None, obs_next: Any = None,
        stream: str = DEFAULT_STREAM, **columns: Any,
    ) -> Floats:  # fmt: skip
        """Learn as `learn_many` does, and return each row's value from just before its own update."""
        batch = self._columns(reward, self._rows(phi, phi_next, obs, obs_next), **columns)
        return self._learn(batch, stream)[1][:, 0].copy()

    def predict(self, phi: Any = None, *, obs: Any = None, fresh: bool = True) -> Any:
        """The value of a row as a float, or of a table of rows as an array. With `fresh` false it never solves."""
        layout, given = self._model.plan.layout, obs if phi is None else phi
        several = _is_table(given, layout.width)
        phi, _, obs, _ = self._rows(phi, None, obs, None)
        holder: messages.States[Any] = messages.States(phi, obs)
        rows = messages.from_state(holder, layout, several=several)
        with self._lock:
            values = queries.predict(self._model, rows, layout.row_field + ("[{row}]" if several else ""), fresh)
        return values if several else float(values[0])

    def weights(self, top: int | None = None, min_abs: float = 0.0) -> Weights:
        """The non-zero weights of at least `min_abs` in size: in index order, or the `top` largest, largest first."""
        with self._lock:
            return queries.weights(self._model, top, min_abs)

    def state(self) -> dict[str, Any]:
        """`steps`, `theta` and the algorithm's own arrays."""
        with self._lock:
            return queries.state(self._model)

    def describe(self) -> dict[str, Any]:
        """`config`, `steps`, `episodes`, `nonzero`, `status` and `diagnostics`."""
        with self._lock:
            model = self._model
            return {
                "config": self.config,
                **diagnostics.progress(model.state["stats"], model.steps, queries.nonzero(model)),
            }

    def history(self) -> dict[str, Any]:
        """The learning curve, as `points`."""
        with self._lock:
            return queries.history(self._model)

    @property
    def steps(self) -> int:
        return self._model.steps

    @property
    def status(self) -> str:
        return diagnostics.status(self._model.state["stats"], self._model.steps)

    @property
    def config(self) -> dict[str, Any]:
        return self._model.plan.settings.to_dict()

    def update(self, **changes: Any) -> None:
        """Change `alpha`, `beta` or `eta` from the next transition on."""
        with self._lock:
            self._model.replan(self._model.plan.changed(changes))

    def reset(self) -> None:
        """Forget what was learned."""
        with self._lock:
            self._model.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, which `tdserve import` takes too. A file already there is replaced only by a whole one."""
        with self._lock, whole_file(path) as file:
            snapshot.write(self._model, file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a snapshot from `save` or `tdserve export`."""
        with open(path, "rb") as file:
            opened = snapshot.Snapshot(file)
            opened.plan.check_size()
            learner = cls.__new__(cls)
            learner._adopt(opened.load())
        return learner

    def __getstate__(self) -> bytes:
        """Pickling and copying go by way of a snapshot."""
        with self._lock, io.BytesIO() as file:
            snapshot.write(self._model, file)
            return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._adopt(snapshot.Snapshot(io.BytesIO(state)).load())

    def _adopt(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()  # kernels run without the GIL

    def _learn(self, batch: Batch, stream: str) -> tuple[Reply, Floats]:
        if stream is not DEFAULT_STREAM:
            check_stream_name(stream)
        with self._lock:
            predictions = self._model.learn(batch, stream)
            last = (predictions.item(-2), predictions.item(-1)) if len(predictions) else ()
            return Reply(len(predictions), self._model.steps, *last), predictions

    def _rows(self, phi: Any, phi_next: Any, obs: Any, obs_next: Any) -> tuple[Any, ...]:
        if self._model.plan.encoder and obs is None and obs_next is None:
            phi, phi_next, obs, obs_next = None, None, phi, phi_next
        return (
            UNSET if phi is None else phi, UNSET if phi_next is None else phi_next,
            UNSET if obs is None else obs, UNSET if obs_next is None else obs_next,
        )  # fmt: skip

    def _columns(self, reward: Any, rows: tuple[Any, ...], **optional: Any) -> Batch:
        count = np.size(reward) if any(value is not None for value in optional.values()) else 0
        given = dict(zip(("phi", "phi_next", "obs", "obs_next"), rows, strict=True)) | {
            field: value if np.iterable(value) else np.broadcast_to(value, count)
            for field, value in optional.items()
            if value is not None
        }
        columns: messages.Columns[Any] = messages.Columns(reward=UNSET if reward is None else reward, **given)
        return messages.from_columns(columns, self._model.plan.layout, "{field}[{row}]")


def _is_table(rows: Any, width: int) -> bool:
    if width > 1 and isinstance(rows, np.ndarray) and rows.shape == (width, 1):
        return False  # one row, as a column
    if isinstance(rows, dict):
        return "indptr" in rows
    if isinstance(rows, list | tuple):
        return bool(rows) and np.iterable(rows[0])
    return getattr(rows, "ndim", 0) > 1
