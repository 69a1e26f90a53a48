"""The chain, the star and Boyan's chain. The papers number states from 1; here state s is row s - 1."""

from typing import Literal

import numpy as np

from tdserve_client.simulators.simulator import END, Simulator


class Chain(Simulator):
    """A random walk on seven states, from the fourth, that pays 1 on leaving the seventh.

    The features are the three bits of the state's number, which cannot represent the true values exactly.
    """

    def __init__(self, seed: int = 0, noise: int = 10) -> None:
        super().__init__(
            features=[[number >> 2, number >> 1 & 1, number & 1] for number in range(1, 8)],
            names=["bit4", "bit2", "bit1"],
            successors=[[max(state - 1, 0), state + 1] for state in range(6)] + [[END, END]],
            rewards=[[0]] * 6 + [[1]],
            starts=[3],
            gamma=0.9,
            noise=noise,
            seed=seed,
        )


class Star(Simulator):
    """Baird's star, learned off-policy: six outer states and a centre, with no end.

    The behaviour takes the solid action (to the centre) one time in seven, else the dotted one (to any outer state).
    The `target` policy always takes one of them. Every value is 0, or with `reward` the state's number.
    """

    def __init__(
        self, seed: int = 0, noise: int = 20, target: Literal["dotted", "solid"] = "dotted", reward: bool = False
    ) -> None:
        if target not in ("dotted", "solid"):
            raise ValueError(f"target must be 'dotted' or 'solid', not {target!r}")
        gamma = 0.99
        numbers = np.arange(1, 8)
        rhos = np.array([0] * 6 + [7] if target == "solid" else [7 / 6] * 6 + [0])
        mean_next_number = 7 if target == "solid" else 3.5
        super().__init__(
            features=np.column_stack([np.diag([2] * 6 + [1]), [1] * 6 + [2]]),
            names=[f"outer{number}" for number in range(1, 7)] + ["centre", "shared"],
            successors=[range(7)] * 7,
            rewards=numbers[:, None] - gamma * mean_next_number if reward else 0,
            rhos=rhos,
            starts=list(range(7)),
            gamma=gamma,
            theta0=[1, 1, 1, 1, 1, 1, 10, 1],
            noise=noise,
            seed=seed,
        )


class Boyan(Simulator):
    """Boyan's chain: from state 12 down to 0, one or two states a step, undiscounted.

    Four features interpolate between states 12, 8, 4 and 0, and represent the true values, -2s, exactly.
    """

    def __init__(self, seed: int = 0, noise: int = 0) -> None:
        peaks = [12, 8, 4, 0]
        super().__init__(
            features=[[max(0, 1 - abs(number - peak) / 4) for peak in peaks] for number in range(1, 13)],
            names=[f"near{peak}" for peak in peaks],
            successors=[[END, END], [0, END]] + [[state - 1, state - 2] for state in range(2, 12)],
            rewards=[[-2]] + [[-3]] * 11,
            starts=[11],
            gamma=1.0,
            noise=noise,
            seed=seed,
        )
