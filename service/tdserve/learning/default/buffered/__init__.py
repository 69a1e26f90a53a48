"""The default for many features: buffer the transitions, refine several LSTD solutions together, and blend them."""

from tdserve.learning.algorithms.base import Method
from tdserve.learning.default.buffered.algorithm import BUFFER_MIB, BufferedLstd
from tdserve.learning.default.screen import Screened

METHOD = Method(
    name="buffered-lstd",
    summary="LSTD for many features: several solutions on a buffer of rows, blended by how they predict later ones",
    citation="Boyan 2002; Saad, Schultz 1986; Painter-Wakefield, Parr 2012",
    build=lambda task: Screened(BufferedLstd(task)),
    defaults={"buffer_mib": BUFFER_MIB, "eta": None, "trace_decay": None, "theta0": None},
    cost="O(non-zeros); a pass over the buffer for each iteration of a read",
    shares_rewards=lambda _: True,
)
