"""Evaluate three policies on a corridor from one stream, in which a fourth acts at random."""

import numpy as np

from tdserve_client import Client

PLACES, GAMMA = 7, 0.9  # walking off the right end pays 1, and off the left nothing
RIGHT = {"timid": 0.4, "keen": 0.6, "eager": 0.8}  # each policy's chance of a step to the right
chances = np.array(list(RIGHT.values()))


def exact_start_value(right):
    moves = right * np.eye(PLACES, k=1) + (1 - right) * np.eye(PLACES, k=-1)
    return np.linalg.solve(np.eye(PLACES) - GAMMA * moves, right * np.eye(PLACES)[-1])[PLACES // 2]


rng = np.random.default_rng(0)
with Client() as client:
    session = client.session(
        "three-policies",
        gamma=GAMMA,
        encoder=[{"type": "one_hot", "size": PLACES}],
        predictions=[{"name": name, "policy": name} for name in RIGHT],
    )
    with session.stream() as stream:
        for _ in range(1500):
            place = PLACES // 2
            stream.observe(place)
            while 0 <= place < PLACES:
                right = rng.random() < 0.5
                place += 1 if right else -1
                rho = (chances if right else 1 - chances) / 0.5  # each policy's chance of that step, over ours
                ended = not 0 <= place < PLACES
                stream.observe([] if ended else place, reward=float(place == PLACES), rho=rho, terminated=ended)
    print("policy  learned  exact")
    for (name, right), value in zip(RIGHT.items(), session.predict(PLACES // 2), strict=True):
        print(f"{name:6}  {value:7.3f}  {exact_start_value(right):5.3f}")
