"""The server's learner, in-process."""

import io
import os
import threading
from typing import Any, Self

import msgspec
import numpy as np

from tdserve.formats import snapshot
from tdserve.learning import kinds
from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel
from tdserve.learning.model.streams import DEFAULT_STREAM, check_stream_name
from tdserve.learning.values.single_steps import SingleSteps
from tdserve_client import inputs
from tdserve_client.batch import Batch, Floats
from tdserve_client.files import whole_file
from tdserve_client.results import Reply, Weights


class Learner:
    """A learner with the settings of a session. A refusal raises TdserveError and changes nothing.

    A row is a list, a NumPy array, a SciPy sparse row, {"indices": ..., "values": ...} or, where features have names,
    a dict or a Series. With an encoder, the rows are raw observations, and may be named `obs` and `obs_next`.
    Each `stream` has its own trace and its own last observation.
    """

    _single_steps: SingleSteps | None

    def __init__(self, **settings: Any) -> None:
        resolved = kinds.resolve(settings)
        resolved.check_size()
        self._adopt(kinds.build(resolved))

    def learn(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = 1.0, terminated: Any = False,
        truncated: Any = False, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
        stream: str = DEFAULT_STREAM,
    ) -> Reply:  # fmt: skip
        """Learn from one transition."""
        spec = self._spec
        if stream is not DEFAULT_STREAM:
            check_stream_name(stream)
        if (  # there may be nothing to convert
            type(phi) is type(phi_next) is np.ndarray and gamma is obs is obs_next is None and self._single_steps
            and isinstance(reward, float) and isinstance(rho, float) and type(terminated) is type(truncated) is bool
        ):  # fmt: skip
            with self._lock:
                if reply := self._single_steps.learn(
                    stream, phi, phi_next, reward, rho, spec.gamma, terminated, truncated
                ):
                    return reply
        batch = inputs.transition(spec, phi, reward, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        if self._takes_single_steps and not batch.phi.is_sparse:
            with self._lock:
                self._single_steps = self._single_steps or SingleSteps(self._model)
                rows = batch.phi.values, batch.phi_next.values
                if reply := self._single_steps.learn(stream, *rows, *batch.outcomes[0].tolist()):
                    return reply
        return self._learn(batch, stream)

    def learn_many(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = None, terminated: Any = None,
        truncated: Any = None, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
        stream: str = DEFAULT_STREAM,
    ) -> Reply:  # fmt: skip
        """Learn from transitions in order, all or none. One number may stand for a column of rho, gamma or a flag."""
        batch = inputs.transitions(self._spec, phi, reward, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        return self._learn(batch, stream)

    def predict_and_learn(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = None, terminated: Any = None,
        truncated: Any = None, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
        stream: str = DEFAULT_STREAM,
    ) -> Floats:  # fmt: skip
        """Learn as `learn_many` does, and return each row's value from just before its own update."""
        batch = inputs.transitions(self._spec, phi, reward, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        values: Floats = self._learn(batch, stream, each=True).values
        return values

    def observe(
        self, row: Any, reward: Any = None, *, rho: Any = 1.0, terminated: Any = False, truncated: Any = False,
        gamma: Any = None, time: Any = None, stream: str = DEFAULT_STREAM,
    ) -> Reply:  # fmt: skip
        """Learn the step from the stream's last row to this one, if it has one. `value` is this row's, after that."""
        return self._learn(inputs.observation(self._spec, row, reward, rho, terminated, truncated, gamma, time), stream)

    def observe_many(
        self, rows: Any, reward: Any = None, *, rho: Any = None, terminated: Any = None, truncated: Any = None,
        gamma: Any = None, time: Any = None, stream: str = DEFAULT_STREAM,
    ) -> Floats:  # fmt: skip
        """Observe rows in order, all or none, and return each one's value."""
        batch = inputs.observations(self._spec, rows, reward, rho, terminated, truncated, gamma, time)
        values: Floats = self._learn(batch, stream, each=True).values
        return values

    def predict(self, phi: Any = None, *, obs: Any = None, fresh: bool = True, stderr: bool = False) -> Any:
        """The value of a row as a float, or of a table of rows as an array. With `fresh` false it never solves.

        With `stderr`, a pair: the values and their standard errors, which are infinite for a row unlike any seen.
        """
        rows, several = inputs.rows(self._spec, phi, obs)
        name = self._spec.row_field + ("[{row}]" if several else "")
        with self._lock:
            values, errors = queries.predict(self._settled(), rows, several, name, fresh, stderr)
        return (values, errors) if stderr else values

    def weights(
        self, top: int | None = None, min_abs: float = 0.0, *, prediction: str | None = None, order: str = "size"
    ) -> Weights:
        """The non-zero weights of at least `min_abs` in size: in index order, or the `top` largest, largest first.

        With `order="effect"` the largest always come first, by the weight's size times its feature's spread.
        """
        with self._lock:
            return queries.weights(self._settled(), top, min_abs, prediction, order)

    def state(self, prediction: str | None = None) -> dict[str, Any]:
        """`steps`, `theta` and the algorithm's own arrays."""
        with self._lock:
            return queries.state(self._settled(), prediction)

    def describe(self) -> dict[str, Any]:
        """`config`, `steps`, `episodes`, `nonzero`, `status`, `diagnostics` and any `predictions`."""
        with self._lock:
            return {"config": self.config, **queries.progress(self._settled(), self._settled().nonzero())}

    def history(self, prediction: str | None = None) -> dict[str, Any]:
        """The learning curve, as `points`."""
        with self._lock:
            return queries.history(self._settled(), prediction)

    @property
    def steps(self) -> int:
        with self._lock:
            return self._settled().steps

    @property
    def status(self) -> str:
        with self._lock:
            return queries.status(self._settled())

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = msgspec.to_builtins(self._model.settings.config)  # a copy
        return config

    def update(self, *, prediction: str | None = None, **changes: Any) -> None:
        """Change `alpha`, `beta` or `eta` from the next transition on, for one prediction or for all."""
        with self._lock:
            self._settled().change(self._model.settings.changed(changes, prediction))

    def reset(self) -> None:
        """Forget what was learned."""
        with self._lock:
            self._settled().reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, which `tdserve import` takes too. A file already there is replaced only by a whole one."""
        with self._lock, whole_file(path) as file:
            snapshot.write(self._settled(), file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a snapshot from `save` or `tdserve export`."""
        with open(path, "rb") as file:
            opened = snapshot.Snapshot(file)
            opened.settings.check_size()
            learner = cls.__new__(cls)
            learner._adopt(opened.load())
        return learner

    def __getstate__(self) -> bytes:
        """Pickling and copying go by way of a snapshot."""
        with self._lock, io.BytesIO() as file:
            snapshot.write(self._settled(), file, with_theta=False)
            return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._adopt(snapshot.Snapshot(io.BytesIO(state)).load())

    def _adopt(self, model: AnyModel) -> None:
        self._model, self._spec = model, model.settings.spec
        self._lock = threading.Lock()  # kernels run without the GIL
        self._takes_single_steps = SingleSteps.suits(model)
        self._single_steps = None

    def _settled(self) -> AnyModel:
        """The model, for whoever holds the lock."""
        if self._single_steps:
            self._single_steps.settle()
        return self._model

    def _learn(self, batch: Batch, stream: str, each: bool = False) -> Reply:
        if stream is not DEFAULT_STREAM:
            check_stream_name(stream)
        with self._lock:
            model = self._settled()
            before = model.steps
            learned = model.learn(batch, stream, (), each)
            return queries.reply(model, model.steps - before, model.steps, learned.predictions, each)
