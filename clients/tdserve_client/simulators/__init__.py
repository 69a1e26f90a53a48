"""Small Markov chains whose true values are known.

chain = Chain(seed=0)
session = client.session("chain", **chain.settings)
for columns in chain.chunks(episodes=2000):
    session.learn_many(**columns)
chain.rmsve(session.weights().to_dense())
"""

from tdserve_client.simulators.problems import Boyan, Chain, Star
from tdserve_client.simulators.simulator import Columns, Simulator

__all__ = ["Boyan", "Chain", "Columns", "Simulator", "Star"]
