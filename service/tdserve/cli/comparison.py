"""What sessions have learned from a simulator, beside the truth."""

from typing import Any

import numpy as np

from tdserve.cli.terminal import print_table
from tdserve_client import Session
from tdserve_client.simulators import Simulator


def errors(simulator: Simulator, theta: Any) -> dict[str, float]:
    with np.errstate(all="ignore"):  # the square of a diverged weight may overflow
        return {"rmsve": simulator.rmsve(theta), "rmspbe": simulator.rmspbe(theta)}


def print_comparison(simulator: Simulator, sessions: dict[str, Session]) -> None:
    """A column for each session: its weights, its value of each state, and its errors."""
    thetas = [session.weights().to_dense() for session in sessions.values()]
    values = [simulator.values(theta) for theta in thetas]
    solution = simulator.td_solution
    is_unique = np.linalg.matrix_rank(simulator.state_features) == simulator.real

    weights: list[list[Any]] = [["weight", *sessions, "TD solution" if is_unique else ""]]
    for n, name in enumerate(simulator.feature_names[: simulator.real]):
        weights.append([name, *(_number(theta[n]) for theta in thetas), _number(solution[n]) if is_unique else ""])
    if simulator.noise:
        kept = [f"{np.count_nonzero(theta[simulator.real :])} of {simulator.noise}" for theta in [*thetas, solution]]
        weights.append(["noise weights kept", *kept[:-1], kept[-1] if is_unique else ""])

    states: list[list[Any]] = [["value", *sessions, "true value"]]
    for n, true_value in enumerate(simulator.true_values):
        states.append([f"state {n + 1}", *(_number(value[n]) for value in values), _number(true_value)])

    measured = [errors(simulator, theta) for theta in [*thetas, solution]]
    summary: list[list[Any]] = [["error", *sessions, "TD solution"]]
    summary += [[name.upper(), *(_number(each[name]) for each in measured)] for name in measured[0]]
    summary.append(["status", *(session.status for session in sessions.values()), ""])
    print_table(weights, states, summary)


def _number(value: float) -> str:
    return f"{value:z.4f}" if abs(value) < 1e6 else f"{value:.3e}"
