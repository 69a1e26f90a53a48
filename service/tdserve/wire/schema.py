"""The fields of each form of message. `forms` checks messages against these names, and /docs shows them."""

from typing import Any, Required, TypedDict

Numbers = float | list[float | list[float]]
Flags = bool | float | list[bool | float | list[bool | float]]
Row = float | list[Any] | dict[str, Any]


class Outcome(TypedDict, total=False):
    reward: Numbers
    rho: Numbers
    terminated: Flags
    truncated: Flags
    gamma: Numbers


class Transition(Outcome, total=False):
    """One step. A row is a list, {"indices", "values"} or an object by name. With an encoder, send `obs`."""

    phi: Row
    phi_next: Row
    obs: Row
    obs_next: Row


class Observation(Outcome, total=False):
    """The stream's next row, with the outcome of the step to it. Only a session of signals takes `time`."""

    observe: Required[Row]
    time: float | str | list[float | str | None] | None


class Step(Transition, total=False):
    """The fields of transitions, or those of observations."""

    observe: Row
    time: float | str | list[float | str | None] | None


class States(TypedDict, total=False):
    phi: Row
    obs: Row


class Question(States, total=False):
    """One row to predict for. If `fresh` is false, nothing is solved for it."""

    fresh: bool
    stderr: bool
    raw: bool


class Query(States, total=False):
    """One row to predict for, or several under `columns`."""

    columns: States
    count: int
    raw: bool


class Message(Step, total=False):
    """A transition or an observation, or several under `transitions` or `columns`, or a question under `predict`.

    `stream` and `seq` make resending safe.
    """

    transitions: list[Transition] | Transition
    columns: Step
    count: int
    each: bool
    predict: Question
    raw: bool
    stream: str
    seq: int
