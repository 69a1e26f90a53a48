"""When the waiting rows are added to the sums, and when the fits are solved.

Both depend on the count of readings alone, so a result is the same however they are split into batches. A round of
solves is spread over consecutive readings, so that none waits for all of it.
"""

import math

import numpy as np

from tdserve.learning.algorithms.base import NotFiniteError
from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.learning.signals import blend, solves, sums
from tdserve.learning.signals.state import Layout, Session

# The rows from one round to the next: an eighth of those so far up to USUAL_WAIT, and never under a 32nd.
EARLY_SHARE, USUAL_WAIT, LATE_SHARE, LONGEST_WAIT = 8, 64, 32, 2**16
TARGETS_AT_ONCE = 64  # whose small fits take about as long as a shared one


def rows_to_next_round(rows: int, layout: Layout) -> int:
    """With many signals a round costs more, and a few rows tell less."""
    early = min(max(rows // EARLY_SHARE, layout.signals // 32 * 8), max(USUAL_WAIT, 2 * layout.signals))
    return min(max(early, rows // LATE_SHARE), LONGEST_WAIT)


def do_what_is_due(session: Session, layout: Layout) -> None:
    tally = session.tally[0]
    waiting, rows, part = int(tally["waiting"]), int(tally["rows"]), int(tally["next_part"])
    solves_now = rows >= tally["next_solve"]
    with one_thread(), np.errstate(all="ignore"):
        if waiting == layout.capacity or (solves_now and part == 0):
            waiters = session.rows, session.traces, session.offsets, session.td_errors
            sums.add_rows(session.products, session.returns, *(array[:waiting] for array in waiters))
            tally["waiting"] = 0
        if solves_now:
            small_parts = math.ceil(len(layout.targets) / TARGETS_AT_ONCE)
            parts = small_parts + layout.shared_fits
            _solve(session, layout, part % parts, small_parts)
            tally["next_part"] = part = (part + 1) % parts
            began = rows + 1 - parts  # the round, if this was its last part
            tally["next_solve"] = rows + 1 if part else max(began + rows_to_next_round(began, layout), rows + 1)


def _solve(session: Session, layout: Layout, part: int, small_parts: int) -> None:
    problem = solves.Problem(session.products, layout.signals, session.tally["covered"][0])
    if part < small_parts:
        some = slice(part * TARGETS_AT_ONCE, (part + 1) * TARGETS_AT_ONCE)
        least_losses = session.losses[some, :, : blend.SHARED + layout.shared_fits].min(axis=-1)
        weights, returns = session.small_weights[some], session.returns[some]
        problem.solve_small(returns, layout.targets[some], layout.gammas, least_losses, session.chosen[some], weights)
    else:
        weights = session.shared_weights[:, :, part - small_parts]
        problem.solve_shared(session.returns, part - small_parts, weights)
    if not math.isfinite(weights.sum()):
        raise NotFiniteError
