"""Learn what a careful policy earns on FrozenLake, from four players who follow it only most of the time."""

import gymnasium as gym
import numpy as np

from tdserve_client import Client
from tdserve_client.gym import LearnValues

GAMMA = 0.95
CAREFUL = np.array([0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0])  # the action to take on each square
ENDS = {5, 7, 11, 12, 15}  # the holes and the goal, from which no step is taken
EXPLORE = 0.3  # how often a player acts at random instead
PLAYERS = 4


def rho(square, action):
    """The careful policy's probability of the action, over the players'."""
    return 1 / (1 - EXPLORE + EXPLORE / 4) if action == CAREFUL[square] else 0.0


def exact_values():
    """Solve the careful policy's Bellman equation from the lake's own model."""
    model = gym.make("FrozenLake-v1").unwrapped.P
    moves, rewards = np.zeros((16, 16)), np.zeros(16)
    for square, action in enumerate(CAREFUL):
        for chance, landing, reward, ends in model[square][action]:
            moves[square, landing] += chance * (not ends)
            rewards[square] += chance * reward
    return np.linalg.solve(np.eye(16) - GAMMA * moves, rewards)


rng = np.random.default_rng(0)
with Client() as client:
    session = client.session("frozen-lake", gamma=GAMMA, encoder=[{"type": "one_hot", "size": 16}])
    with LearnValues(gym.make_vec("FrozenLake-v1", PLAYERS), session, rho=rho) as lakes:
        squares, _ = lakes.reset(seed=0)
        for _ in range(15_000):
            actions = np.where(rng.random(PLAYERS) < EXPLORE, rng.integers(4, size=PLAYERS), CAREFUL[squares])
            squares, *_ = lakes.step(actions)
    print("square  learned  exact")
    for square, exact in enumerate(exact_values()):
        if square not in ENDS:
            print(f"{square:6}  {session.predict([square]):7.3f}  {exact:5.3f}")
