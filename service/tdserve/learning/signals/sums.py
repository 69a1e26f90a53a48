"""The sums of a least-squares fit of each target's discounted changes to come, which is LSTD(1).

    products = sum of phi phi'        returns = sum of phi G

One matrix serves every target and horizon. A return G is completed as the readings come: until then the blend's latest
offset p stands for the rest of it. With the TD error delta and the trace z of the rows before, each row therefore adds
phi p + z delta. Rows wait until there are enough for one matrix product.
"""

from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.signals.records import flushed

STRIP = 128  # rows of the matrix at a time, which stay in the cache while they are mirrored


@inlined
def follow_traces(traces: Floats, gammas: Floats, phi: Floats, continues: bool, before: Floats) -> None:
    """Move each horizon's trace on by a row, and keep it as it was before."""
    for horizon in range(len(gammas)):
        trace, old, gamma = traces[horizon], before[horizon], gammas[horizon]
        for at in range(len(trace)):
            old[at] = flushed(trace[at]) if continues else 0.0
            trace[at] = gamma * old[at] + phi[at]


def add_rows(products: Floats, returns: Floats, rows: Floats, traces: Floats, offsets: Floats, errors: Floats) -> None:
    """Traces are by row and horizon; offsets and TD errors by row, horizon and target."""
    for start in range(0, len(products), STRIP):
        strip, stop = slice(start, start + STRIP), start + STRIP
        products[strip, :stop] += rows[:, strip].T @ rows[:, :stop]
        products[:start, strip] = products[strip, :start].T
    for horizon in range(traces.shape[1]):
        returns[:, horizon] += offsets[:, horizon].T @ rows + errors[:, horizon].T @ traces[:, horizon]
