"""A simulated room's readings go in, and predictions of its temperature come out as it runs."""

import numpy as np

from tdserve_client import Client

rng, temp, supply = np.random.default_rng(0), 21.0, 40.0
with Client() as client:
    session = client.session("plant", signals=["temp", "supply"], targets=["temp"], horizons=[1, 10, 100])
    for minute in range(2001):
        temp += 0.1 * (21 - temp) + 0.05 * (supply - 40) + rng.normal(0, 0.02)  # the supply water heats the room
        supply += 0.05 * (40 - supply) + rng.normal(0, 0.5)
        ahead = session.observe({"temp": temp, "supply": supply}, time=1_800_000_000 + 60 * minute).value
        if minute % 200 == 0:
            print(f"minute {minute:4}: {temp:.2f} now; over the next 1, 10 and 100 minutes", np.round(ahead, 2))
