"""One named learner on the server."""

import copy
import os
from typing import Any, Literal, Self

import numpy as np

from tdserve_client import inputs, messages
from tdserve_client.batch import Batch, Rows
from tdserve_client.errors import InvalidInput
from tdserve_client.files import whole_file
from tdserve_client.pool import Pool
from tdserve_client.results import Reply, Weights
from tdserve_client.sender import Sender
from tdserve_client.settings import input_spec, settings_json
from tdserve_client.stream import Stream
from tdserve_client.transport.channel import encode
from tdserve_client.transport.endpoint import JSON, MSGPACK


class Session:
    """Get one from `Client.session`. Its calls that learn share one stream, so traces run through them.

    A row is a list, an array, {"indices", "values"}, a SciPy sparse row, or values by name. With an encoder, rows are
    observations, which may also be named `obs` and `obs_next`. Where the session lists predictions, `reward`, `rho`
    and `gamma` may have a value for each, and every answer has.
    """

    def __init__(self, pool: Pool, description: dict[str, Any]) -> None:
        self.name: str = description["name"]
        self._pool = pool
        self._endpoint = pool.endpoint
        self._path = f"/v1/sessions/{self.name}"
        self._spec = input_spec(description)
        self._open(None)

    def __repr__(self) -> str:
        return f"<Session {self.name!r} at {self._endpoint.url}>"

    def learn(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = 1.0, terminated: Any = False,
        truncated: Any = False, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
    ) -> Reply:  # fmt: skip
        """Learn one transition, and wait until it is stored."""
        batch = inputs.transition(self._spec, phi, reward, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        return self._sender.learn_one(batch)

    def learn_many(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = None, terminated: Any = None,
        truncated: Any = None, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
    ) -> Reply:  # fmt: skip
        """Learn any number of transitions in order, and wait until they are stored.

        `rho`, `gamma` and the flags may be one value for all. Bad shapes and numbers are refused before anything
        is sent. If the server refuses a later part, the error's `learned` says how many transitions were learned.
        """
        batch = inputs.transitions(self._spec, phi, reward, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        return self._sender.learn_many(batch)[0] if len(batch) else Reply(applied=0, steps=self.steps)

    def predict_and_learn(
        self, phi: Any = None, reward: Any = None, phi_next: Any = None, rho: Any = None, terminated: Any = None,
        truncated: Any = None, gamma: Any = None, *, obs: Any = None, obs_next: Any = None,
    ) -> Any:  # fmt: skip
        """Learn as `learn_many` does, and return each row's value from just before its own update."""
        batch = inputs.transitions(self._spec, phi, reward, phi_next, rho, terminated, truncated, gamma, obs, obs_next)
        return self._sender.learn_many(batch, each=True)[1]

    def observe(
        self, row: Any, reward: Any = None, *, rho: Any = 1.0, gamma: Any = None, terminated: Any = False,
        truncated: Any = False, time: Any = None,
    ) -> Reply:  # fmt: skip
        """Learn the step from the last observed row to this one, or begin an episode. `value` is this row's."""
        batch = inputs.observation(self._spec, row, reward, rho, terminated, truncated, gamma, time)
        reply = self._sender.learn_one(batch)
        if reply.duplicate:
            reply.value = self._value_again(batch)
        return reply

    def observe_many(
        self, rows: Any, reward: Any = None, *, rho: Any = None, gamma: Any = None, terminated: Any = None,
        truncated: Any = None, time: Any = None,
    ) -> Any:  # fmt: skip
        """Observe any number of rows in order, and return the value of each."""
        batch = inputs.observations(self._spec, rows, reward, rho, terminated, truncated, gamma, time)
        return self._sender.learn_many(batch, each=True)[1]

    def stream(self) -> Stream:
        """A new stream, with a trace of its own, for sending steps one at a time without waiting."""
        return self._pool.stream(self._path, self._spec)

    def on_stream(self, name: str) -> Self:
        """The same session, whose calls go on from where the stream `name` stands. It should have one sender."""
        if not name:
            raise InvalidInput("bad_name", "a stream's name cannot be empty", "stream")
        session = copy.copy(self)
        session._open(name)
        return session

    def predict(self, phi: Any = None, fresh: bool = True, *, obs: Any = None, stderr: bool = False) -> Any:
        """The value of a row, as a float, or of each of several rows, as an array.

        With `fresh` false, nothing is solved for it. With `stderr`, the answer is a pair: the values, and their
        standard errors, which are infinite for rows unlike anything seen.
        """
        rows, several = inputs.rows(self._spec, phi, obs)
        values, errors = (self._predict_many if several else self._predict_one)(rows, bool(fresh), bool(stderr))
        return (values, errors) if stderr else values

    def weights(
        self, top: int | None = None, min_abs: float = 0, *, order: Literal["size", "effect"] = "size",
        prediction: str | None = None,
    ) -> Weights:  # fmt: skip
        """The non-zero weights in index order, or the `top` largest in size, largest first.

        With `order="effect"` they are ranked by weight times the feature's spread, which `effects` then holds.
        """
        order_given = None if order == "size" else order
        found = self._read("/weights", top=top, min_abs=min_abs, order=order_given, prediction=prediction)
        indices, values = np.array(found["indices"], np.int64), np.array(found["values"], np.float64)
        counts = found["steps"], found["features"], found["nonzero"]
        effects = messages.array(found.get("effects"))
        return Weights(*counts, indices, values, found.get("names"), found.get("index_base", 0), effects)

    def state(self, *, prediction: str | None = None) -> dict[str, Any]:
        """The step count, `theta`, and the algorithm's own vectors and matrices."""
        return self._read("/state", prediction=prediction)

    def describe(self) -> dict[str, Any]:
        """The name, config, counts, status and diagnostics."""
        return self._read("")

    def history(self, *, prediction: str | None = None) -> dict[str, Any]:
        """The learning curve."""
        return self._read("/history", prediction=prediction)

    @property
    def steps(self) -> int:
        return int(self.describe()["steps"])

    @property
    def status(self) -> str:
        return str(self.describe()["status"])

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.describe()["config"])

    def update(self, *, prediction: str | None = None, **settings: Any) -> dict[str, Any]:
        """Change `alpha`, `beta` or `eta` from the next transition on."""
        query, body = _given(prediction=prediction), settings_json(settings)
        return dict(self._endpoint.change(self.name, "PATCH", self._path, JSON, content=body, params=query))

    def reset(self) -> dict[str, Any]:
        """Forget what was learned, and all that this client's streams have sent so far."""
        return dict(self._wipe("POST", "/reset"))

    def delete(self) -> None:
        """Remove the session from the server."""
        self._wipe("DELETE", "")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, for `Client.load` or `Learner.load`. A file at `path` is replaced only by a whole one."""

        def attempt(patience: float) -> None:
            with whole_file(path) as file, self._endpoint.response("GET", f"{self._path}/snapshot", patience) as body:
                file.writelines(body.iter_bytes())

        self._endpoint.persist(attempt)

    def _open(self, stream: str | None) -> None:
        self._channel = self._pool.channel(self._path, stream)
        self._sender = Sender(self._channel, self._spec, self._pool.message_size)

    def _wipe(self, method: str, route: str) -> Any:
        """A call that drops every stream's last row. What the open streams hold must not arrive after it."""
        streams = self._pool.streams_of(self._path)
        for stream in streams:
            stream.settle()
        answer = self._endpoint.change(self.name, method, self._path + route)
        self._channel.forget_observation()
        for stream in streams:
            stream.forget_observation()
        return answer

    def _read(self, route: str, **query: Any) -> dict[str, Any]:
        answer: dict[str, Any] = self._endpoint.request("GET", self._path + route, params=_given(**query))
        return answer

    def _value_again(self, observed: Batch) -> Any:
        """Stands in for the value in a reply that was lost. That of a reading depends on more than its row."""
        count = self._spec.predictions
        if self._spec.signals or observed.blank is not None:
            value = np.nan if self._spec.signals else 0.0
            return np.full(count, value) if count else value
        return self._predict_one(observed.phi, fresh=False, stderr=False)[0]

    def _predict_one(self, row: Rows, fresh: bool, stderr: bool) -> tuple[Any, Any]:
        spec = self._spec
        question = {spec.row_field: messages.row(row, spec), "fresh": fresh}
        with self._channel.lock:
            reply = self._channel.ask(question | _given(stderr=stderr or None, raw=bool(spec.predictions) or None))
        errors = messages.array(reply.stderr)
        if errors is None:
            errors = np.inf
        return messages.array(reply.value), errors

    def _predict_many(self, rows: Rows, fresh: bool, stderr: bool) -> tuple[Any, Any]:
        spec, count = self._spec, rows.length(self._spec.width)
        inputs.check_rows(rows, spec, spec.row_field + "[{row}]")
        answers = np.empty((1 + stderr, count, spec.predictions or 1))
        row_bytes = 8 * (answers[:, :1].size + (0 if rows.is_sparse else spec.width))
        options = {"params": {"fresh": fresh, "stderr": stderr}, "headers": MSGPACK}
        for start, stop in messages.cuts(count, 8 * self._pool.message_size, row_bytes, rows):
            columns = {spec.row_field: messages.column(rows.part(start, stop, spec.width), spec)}
            body = encode({"columns": columns, "count": stop - start, "raw": True})
            reply = self._endpoint.request("POST", f"{self._path}/predict", content=body, **options)
            for answer, field in zip(answers, ("values", "stderr"), strict=False):
                answer[start:stop] = messages.array(reply[field]).reshape(stop - start, -1)
        shaped = answers if spec.predictions else answers[:, :, 0]
        return shaped[0], shaped[-1]


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
