"""One named learner on the server."""

import json
import os
from typing import Any

import numpy as np

from tdserve_client.columns import as_rows, check, cut, gather, to_message
from tdserve_client.errors import TdserveError
from tdserve_client.files import whole_file
from tdserve_client.pool import Pool
from tdserve_client.results import Reply, Weights
from tdserve_client.rows import FLOAT, INDEX, Layout, SparseRow, check_not_flags, invalid, is_scipy, plain
from tdserve_client.stream import Stream
from tdserve_client.transport.channel import encode
from tdserve_client.transport.endpoint import JSON, MSGPACK
from tdserve_client.transport.retry import Outage


class Session:
    """Get one from `Client.session`. Its `learn` and `learn_many` calls share one stream, so traces run through them.

    A row is a list, an array, {"indices", "values"} or a SciPy sparse row. With an encoder, rows are observations,
    which may also be named `obs` and `obs_next`.
    """

    def __init__(self, pool: Pool, description: dict[str, Any]) -> None:
        self.name: str = description["name"]
        self._pool = pool
        self._endpoint = pool.endpoint
        self._path = f"/v1/sessions/{self.name}"
        self._layout = Layout.of(description["config"])
        self._channel = pool.channel(self._path)

    def __repr__(self) -> str:
        return f"<Session {self.name!r} at {self._endpoint.url}>"

    def learn(
        self,
        phi: Any = None,
        reward: Any = None,
        phi_next: Any = None,
        rho: float = 1.0,
        terminated: bool = False,
        truncated: bool = False,
        gamma: float | None = None,
        *,
        obs: Any = None,
        obs_next: Any = None,
    ) -> Reply:
        """Learn one transition, and wait until it is stored."""
        phi, phi_next = self._layout.either(phi, phi_next, obs, obs_next)
        check_not_flags(rho)
        field, next_field = self._layout.fields
        fields = {field: self._row(phi, field), "rho": rho}
        if terminated:
            fields["terminated"] = terminated
        else:
            fields[next_field] = self._row(phi_next, next_field)
        if truncated:
            fields["truncated"] = truncated
        if reward is not None:
            fields["reward"] = float(reward) if isinstance(reward, bool | np.bool_) else reward
        if gamma is not None:
            fields["gamma"] = gamma
        with self._channel.lock:
            self._channel.send(fields, 1, wait=True)
            return self._channel.last_reply

    def learn_many(
        self,
        phi: Any = None,
        reward: Any = None,
        phi_next: Any = None,
        rho: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        gamma: Any = None,
        *,
        obs: Any = None,
        obs_next: Any = None,
    ) -> Reply:
        """Learn any number of transitions in order, and wait until they are stored.

        `rho`, `gamma` and the flags may be one value for all. Bad shapes and numbers are refused before anything
        is sent. If the server refuses a later part, the error says how many transitions were learned.
        """
        phi, phi_next = self._layout.either(phi, phi_next, obs, obs_next)
        if rho is not None:
            check_not_flags(rho)
        columns = gather(
            self._layout, phi, phi_next, reward, rho=rho, terminated=terminated, truncated=truncated, gamma=gamma
        )
        count = len(columns["reward"])
        if not count:
            return Reply(applied=0, steps=self.steps)
        check(columns, self._pool.message_size)
        channel = self._channel
        with channel.lock:
            before = channel.learned
            try:
                for _, piece in cut(columns, self._pool.message_size):
                    channel.send(to_message(piece, self._layout), len(piece["reward"]))
                channel.settle(wait=True)
            except BaseException as error:
                channel.abandon(error)
                if isinstance(error, TdserveError) and channel.learned > before:
                    error.detail += f"; the first {channel.learned - before:,} of {count:,} transitions were learned"
                raise
            last = channel.last_reply
            return Reply(count, last.steps, last.value, last.td_error, last.duplicate)

    def stream(self) -> Stream:
        """A new stream, with a trace of its own, for sending transitions one at a time without waiting."""
        return self._pool.stream(self._path, self._layout)

    def predict(self, phi: Any = None, fresh: bool = True, *, obs: Any = None) -> Any:
        """The value of a row, as a float, or of each of several rows, as an array.

        With `fresh` false, a least-squares method answers from its last solution and does not solve again.
        """
        phi, _ = self._layout.either(phi, None, obs, None)
        field = self._layout.fields[0]
        if not self._is_several(phi):
            with self._channel.lock:
                value = self._channel.ask({field: self._row(phi, field), "fresh": bool(fresh)}).value
            assert value is not None
            return value
        pieces = cut({field: as_rows(self._layout, phi, field)}, 8 * self._pool.message_size)
        # Observations go as nested lists: raw bytes would not say how wide each is.
        messages = ({"columns": piece} if field == "obs" else to_message(piece, self._layout) for _, piece in pieces)
        return np.concatenate([np.zeros(0), *(self._predict(message, fresh)["values"] for message in messages)])

    def weights(self, top: int | None = None, min_abs: float = 0) -> Weights:
        """The non-zero weights in index order, or the `top` largest in size, largest first."""
        query = {"min_abs": min_abs} if top is None else {"min_abs": min_abs, "top": top}
        found = self._request("GET", "/weights", params=query)
        indices, values = np.array(found["indices"], np.int64), np.array(found["values"], np.float64)
        counts = found["steps"], found["features"], found["nonzero"]
        return Weights(*counts, indices, values, found.get("names"), found.get("index_base", 0))

    def state(self) -> dict[str, Any]:
        """The step count, `theta`, and the algorithm's own vectors and matrices."""
        return self._request("GET", "/state")

    def describe(self) -> dict[str, Any]:
        """The name, config, counts, status and diagnostics."""
        return self._request("GET")

    def history(self) -> dict[str, Any]:
        """The learning curve."""
        return self._request("GET", "/history")

    @property
    def steps(self) -> int:
        return int(self.describe()["steps"])

    @property
    def status(self) -> str:
        return str(self.describe()["status"])

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.describe()["config"])

    def update(self, **settings: Any) -> dict[str, Any]:
        """Change `alpha`, `beta` or `eta` from the next transition on."""
        return self._request("PATCH", content=settings_json(settings), headers=JSON)

    def reset(self) -> dict[str, Any]:
        """Forget what was learned."""
        return self._request("POST", "/reset")

    def delete(self) -> None:
        """Remove the session from the server."""
        repeated = False

        def attempt(patience: float) -> None:
            nonlocal repeated
            try:
                self._endpoint.try_once("DELETE", self._path, patience)
            except Outage:
                repeated = True
                raise
            except TdserveError as error:
                if not (repeated and error.status == 404):  # else only the first answer was lost
                    raise

        self._endpoint.persist(attempt)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, for `Client.load` or `Learner.load`. A file at `path` is replaced only by a whole one."""

        def attempt(patience: float) -> None:
            with whole_file(path) as file, self._endpoint.response("GET", f"{self._path}/snapshot", patience) as body:
                file.writelines(body.iter_bytes())

        self._endpoint.persist(attempt)

    def _request(self, method: str, route: str = "", **options: Any) -> dict[str, Any]:
        answer: dict[str, Any] = self._endpoint.request(method, self._path + route, **options)
        return answer

    def _predict(self, message: dict[str, Any], fresh: bool) -> dict[str, Any]:
        route = "/predict" if fresh else "/predict?fresh=false"
        return self._request("POST", route, content=encode(message), headers=MSGPACK)

    def _row(self, row: Any, field: str) -> Any:
        converted = self._layout.row(row, field)
        if isinstance(converted, SparseRow):
            return {"indices": converted.indices.astype(INDEX).tolist(), "values": converted.values.astype(FLOAT)}
        return converted.data

    def _is_several(self, rows: Any) -> bool:
        if isinstance(rows, dict):
            return "indptr" in rows
        if isinstance(rows, np.ndarray) and rows.shape == (self._layout.features, 1) != (1, 1):
            return False  # one row, as a column
        if isinstance(rows, tuple) and self._layout.features is None:
            return False  # one observation, in parts
        if isinstance(rows, list | tuple):
            return not rows or isinstance(rows[0], dict | list | tuple) or is_scipy(rows[0]) or np.ndim(rows[0]) > 0
        return np.ndim(rows) > 1


def settings_json(settings: dict[str, Any]) -> str:
    try:
        return json.dumps(settings, default=plain, allow_nan=False)
    except ValueError:
        for name, value in json.loads(json.dumps(settings, default=plain)).items():
            _require_finite(value, name)
        raise


def _require_finite(value: Any, field: str) -> None:
    """JSON has no NaN or infinity, so the server could only point at a byte."""
    if isinstance(value, dict):
        for name, part in value.items():
            _require_finite(part, f"{field}.{name}")
    elif isinstance(value, list):
        for position, part in enumerate(value):
            _require_finite(part, f"{field}[{position}]")
    elif isinstance(value, float) and not np.isfinite(value):
        raise invalid(field, f"is {value}; it must be finite", "not_finite")
