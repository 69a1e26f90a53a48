"""A pass through the client that needs nothing else installed. `alone.py` runs it, with a server at TDSERVE_URL."""

import importlib.util
import sys
import tempfile
from datetime import datetime

import gymnasium as gym
import numpy as np

from tdserve_client import Client, Conflict, InvalidInput, NotFound
from tdserve_client.gym import LearnValues
from tdserve_client.simulators import Boyan


def refuses(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind:
        return True
    return False


assert not any(map(importlib.util.find_spec, ["tdserve", "numba", "scipy", "fastapi"]))
for transport in "ws", "http":
    with Client(transport=transport, message_size=50_000) as client, tempfile.TemporaryDirectory() as folder:
        boyan, name = Boyan(), f"{sys.argv[1]}-{transport}"
        session = client.session(name, **boyan.settings)
        session.learn_many(**boyan.episodes(1000))
        assert boyan.rmsve(session.weights()) < 0.5
        with session.stream() as stream:
            stream.send({"near0": 1}, np.float32(0), terminated=np.True_)
            stream.observe(np.eye(4)[3])
            stream.observe([], 0, terminated=True)
            assert refuses(InvalidInput, stream.send, np.ma.masked_equal([1, 0, 0, 9], 9), 0, terminated=True)
        assert stream.learned == 2
        assert session.learn({"indices": [3]}, 0, terminated=True).applied == 1
        values, errors = session.predict(np.eye(4), stderr=True)
        assert np.allclose(values, boyan.td_solution, atol=1) and (errors < 1).all()
        assert abs(session.predict([1, 0, 0, 0]) - values[0]) < 1e-6
        session.save(f"{folder}/saved.npz")
        assert refuses(Conflict, client.load, name, f"{folder}/saved.npz")
        session.delete()
        assert refuses(NotFound, session.learn, [1, 0, 0, 0], 0, terminated=True)
        assert client.load(name, f"{folder}/saved.npz").steps > 1000

        plant = client.session(f"{name}-plant", signals=["a", "b"], horizons=[1, 5])
        assert np.isnan(plant.observe({"a": 1}, time=datetime(2027, 1, 2)).value).tolist() == [0, 0, 1, 1]
        assert plant.observe_many(np.ones((2, 2)), time=np.array(["2027-01-03", "2027-01-04"], "M8[D]")).shape == (2, 4)

        lake = client.session(f"{name}-lake", gamma=0.9, encoder=[{"type": "one_hot", "size": 16}])
        with LearnValues(gym.make_vec("FrozenLake-v1", 2), lake) as lakes:
            lakes.reset(seed=0)
            lakes.step(np.array([0, 0]))
        assert lake.steps == 2
