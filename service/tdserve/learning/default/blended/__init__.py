"""blended-lstd: a few LSTD solutions, blended by how they predict rows that they have not yet seen.

blocks           rows wait, as traces and differences
judge            the candidates are tried on them
sums             they join A and b, which are kept at several ages
candidates       now and then, the sums are solved
standard_errors  on request, so is their noise
selection        with `eta`, it takes the place of the candidates and the judge
"""

from tdserve.learning.algorithms.base import Algorithm, Method, Task
from tdserve.learning.default.blended.blending import Blending
from tdserve.learning.default.blended.selecting import Selecting
from tdserve.learning.default.screen import Screened


def unscreened(task: Task) -> Algorithm:
    return Blending(task) if task.settings.eta is None else Selecting(task)


METHOD = Method(
    "blended-lstd", "LSTD with several ridges and memories, blended by how they predict new rows", "tdserve",
    lambda task: Screened(unscreened(task)),
    {"trace_decay": 0.0, "theta0": None, "eta": None}, "O(k^2); O(k^3) a read", keeps_matrix=True,
    shares_rewards=lambda settings: settings.eta is None, has_stderr=True,
)  # fmt: skip
