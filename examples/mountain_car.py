"""Learn how far MountainCar is from its goal, under a policy that mostly pushes the way the car is moving."""

import gymnasium as gym
import numpy as np

from tdserve_client import Client
from tdserve_client.gym import LearnValues

rng = np.random.default_rng(0)
car = gym.make("MountainCar-v0")
tiles = {"type": "tiles", "low": car.observation_space.low, "high": car.observation_space.high}

with Client() as client:
    session = client.session("mountain-car", gamma=0.99, encoder=[tiles])
    with LearnValues(car, session) as env:
        obs, _ = env.reset(seed=0)
        for _ in range(50_000):
            action = rng.integers(3) if rng.random() < 0.2 else 2 if obs[1] >= 0 else 0
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                obs, _ = env.reset()
    print(f"at rest in the valley: {session.predict([-0.5, 0.0]):.1f}")
    print(f"speeding up the hill:  {session.predict([0.2, 0.04]):.1f}")
