"""Stream what happens in a Gymnasium environment to a session, or to an in-process learner."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any, Protocol, Self, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from tdserve_client.inputs.outcomes import refuse_flags
from tdserve_client.results import Reply
from tdserve_client.session import Session

Ratio = Callable[[Any, Any], Any]
ToRow = Callable[[Any], Any]


class Learner(Protocol):
    """What is needed of a `tdserve.Learner`, which this package does not import."""

    def learn(self, phi: Any, reward: Any, phi_next: Any, *, stream: str) -> Reply: ...

    def describe(self) -> dict[str, Any]: ...


class LearnValues(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An environment that behaves as `env` does, while `session` learns the values of the policy that drives it.

    `rho(obs, action)` is the target policy's probability of the action over the acting policy's. `features(obs)`
    replaces the flattening of observations. `session` may be a `tdserve.Learner`. A vector environment gets a
    `LearnVectorValues`.
    """

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> Any:
        return LearnVectorValues(env, *arguments, **options) if isinstance(env, VectorEnv) else super().__new__(cls)

    def __init__(
        self, env: Any, session: Session | Learner, rho: Ratio | None = None, features: ToRow | None = None
    ) -> None:
        super().__init__(env)
        self._to_row = _row_maker(env.observation_space, session, features)
        self._recorder = _Recorder(session, self._to_row, rho)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._recorder.start(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._recorder.act(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._recorder.observe(obs, reward, terminated, truncated)
        return obs, reward, terminated, truncated, info

    def row(self, obs: Any) -> Any:
        """What is sent for an observation, and so what `session.predict` takes."""
        return self._to_row(obs)

    def flush(self) -> None:
        """Wait until every step so far is learned."""
        self._recorder.flush()

    def close(self) -> None:
        """Flush, then close the stream and the environment."""
        try:
            self._recorder.close()
        finally:
            super().close()


class LearnVectorValues(VectorWrapper):  # older Gymnasium takes no type arguments
    """`LearnValues` for a vector environment. `rho` and `features` see one sub-environment's observation at a time."""

    def __init__(
        self, env: Any, session: Session | Learner, rho: Ratio | None = None, features: ToRow | None = None
    ) -> None:
        super().__init__(env)
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_in_same_step = mode is AutoresetMode.SAME_STEP
        self._to_row = _row_maker(env.single_observation_space, session, features)
        self._recorders = [_Recorder(session, self._to_row, rho) for _ in range(env.num_envs)]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        chosen = (options or {}).get("reset_mask")  # read first: Gymnasium removes it from the options
        batch, info = self.env.reset(seed=seed, options=options)
        for number, obs in enumerate(iterate(self.observation_space, batch)):
            if chosen is None or chosen[number]:
                self._recorders[number].start(obs)
        return batch, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        for recorder, action in zip(self._recorders, iterate(self.action_space, actions), strict=True):
            recorder.act(action)
        batch, rewards, terminated, truncated, info = self.env.step(actions)
        for number, obs in enumerate(iterate(self.observation_space, batch)):
            recorder, outcome = self._recorders[number], (rewards[number], terminated[number], truncated[number])
            if self._resets_in_same_step and (terminated[number] or truncated[number]):
                final = info[number]["final_obs"] if isinstance(info, list) else info["final_obs"][number]
                recorder.observe(final, *outcome)
                recorder.start(obs)
            else:
                recorder.observe(obs, *outcome)
        return batch, rewards, terminated, truncated, info

    def row(self, obs: Any) -> Any:
        """What is sent for one sub-environment's observation, and so what `session.predict` takes."""
        return self._to_row(obs)

    def flush(self) -> None:
        """Wait until every step so far is learned."""
        for recorder in self._recorders:
            recorder.flush()

    def close(self, **options: Any) -> None:
        """Flush, then close the streams and the environment."""
        with ExitStack() as closing:  # one refusal must not keep the other streams from flushing
            closing.callback(super().close, **options)
            for recorder in self._recorders:
                closing.callback(recorder.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Recorder:
    """Turns one environment's resets and steps into one stream's transitions.

    The newest transition of a running episode is held until the next call, so that a reset can mark it truncated.
    """

    def __init__(self, session: Session | Learner, to_row: ToRow, rho: Ratio | None) -> None:
        self._session = session
        self._to_row = to_row
        self._ratio = rho
        self._closing = ExitStack()
        self._stream: Any = None
        self._row: Any = None  # None between episodes
        self._obs: Any = None
        self._rho: Any = 1.0
        self._held: Callable[..., object] | None = None
        self._trace_is_open = False

    def start(self, obs: Any) -> None:
        self._row = None
        if self._held is not None:
            self._release(truncated=True)
        elif self._trace_is_open:  # a flush has sent the last transition unmarked; a new stream has no trace
            self.close()
        self._trace_is_open = False
        self._arrive(obs)

    def act(self, action: Any) -> None:
        self._release()
        if self._ratio is not None and self._row is not None:
            self._rho = deepcopy(self._ratio(self._obs, action))
            refuse_flags(np.asarray(self._rho))

    def observe(self, obs: Any, reward: SupportsFloat, terminated: bool, truncated: bool) -> None:
        row, self._row = self._row, None
        if row is None:  # this step was an automatic reset, or came after the end
            if not (terminated or truncated):
                self.start(obs)
            return
        if not terminated:
            self._arrive(obs)
        if self._stream is None:
            self._stream = self._open_stream()
        self._held = partial(self._stream.send, row, deepcopy(reward), self._row, rho=self._rho)
        self._trace_is_open = not (terminated or truncated)
        if terminated or truncated:
            self._row = None
            self._release(terminated=bool(terminated), truncated=bool(truncated and not terminated))

    def flush(self) -> None:
        self._release()
        if self._stream is not None:
            self._stream.flush()

    def close(self) -> None:
        self._stream = None
        with self._closing:
            self._release()

    def _open_stream(self) -> Any:
        if isinstance(self._session, Session):
            stream = self._closing.enter_context(self._session.stream())
            stream.before_close = self._release  # the client, or the process's end, may close it first
            return stream
        return _LocalStream(self._session)

    def _arrive(self, obs: Any) -> None:
        self._row = self._to_row(obs)
        self._obs = None if self._ratio is None else deepcopy(obs)

    def _release(self, **flags: bool) -> None:
        send, self._held = self._held, None
        if send is not None:
            send(**flags)


class _LocalStream:
    """A learner's stream, with a trace of its own. It learns as it is sent to, so nothing is left to flush."""

    def __init__(self, learner: Learner) -> None:
        self.send = partial(learner.learn, stream=secrets.token_hex(12))

    def flush(self) -> None:
        pass


def _row_maker(space: spaces.Space[Any], session: Session | Learner, features: ToRow | None) -> ToRow:
    """A function from an observation to a row that shares no memory with it, as environments reuse their buffers."""
    if not hasattr(session, "learn"):
        raise TypeError(f"session must come from Client.session or be a tdserve.Learner, not {type(session).__name__}")
    if features is not None:
        return lambda obs: deepcopy(features(obs))
    if not space.is_np_flattenable:
        raise TypeError(f"{type(space).__name__} observations have no fixed length: pass features=, a function of one")
    config = session.describe()["config"]
    if not config.get("encoder"):
        return lambda obs: np.array(spaces.flatten(space, obs), np.float64)
    return partial(_flatten, space, config.get("index_base", 0))


def _flatten(space: spaces.Space[Any], index_base: int, obs: Any) -> NDArray[np.float64]:
    """An observation's numbers in order. Discrete values count from `index_base`, as one_hot takes them."""
    if isinstance(space, spaces.Tuple):
        return np.concatenate([_flatten(part, index_base, value) for part, value in zip(space, obs, strict=True)])
    if isinstance(space, spaces.Dict):
        return np.concatenate([_flatten(part, index_base, obs[key]) for key, part in space.items()])
    values = np.array(obs, np.float64).ravel()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        values += index_base - np.ravel(space.start).astype(np.float64)
    return values
