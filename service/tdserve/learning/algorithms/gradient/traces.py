"""The eligibility traces. `carry` holds what the stream's last transition left."""

from tdserve.learning.algorithms.gradient.rules import TRUE_ONLINE_TD
from tdserve.learning.algorithms.gradient.working_set import PHI, TRACE, UNIT, Memory, W
from tdserve.learning.algorithms.stepping import FOLLOW_ON, LAST_DISCOUNT, TRACE_NORM
from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.rows import dot

BELOW_ROUNDING = 1e-17  # a trace entry this much smaller than the whole trace is dropped


@inlined
def advance(memory: Memory, size: int, rho: float, alpha: float, carry: Floats) -> tuple[float, float]:
    """z = keep z + add phi. Return z.w and |z / m|**2."""
    tuning, work = memory.tuning, memory.work
    keep, add = rho * carry[LAST_DISCOUNT] * tuning.trace_decay, rho
    if tuning.emphatic:  # F = rho_prev g_prev F + 1, of which the carry holds rho_prev F
        follow_on = carry[LAST_DISCOUNT] * carry[FOLLOW_ON] + 1
        carry[FOLLOW_ON] = rho * follow_on
        add = rho * (tuning.trace_decay + (1 - tuning.trace_decay) * follow_on)
    elif tuning.rule == TRUE_ONLINE_TD:  # the dutch trace
        add = alpha * rho * (1 - keep * dot(work[PHI, :size], work[TRACE]))

    floor = BELOW_ROUNDING**2 * carry[TRACE_NORM]
    z_w = norm = 0.0
    for s in range(size):
        old = work[TRACE, s]
        z = (0.0 if old * work[UNIT, s] * old <= floor else keep * old) + add * work[PHI, s]
        work[TRACE, s] = z
        z_w += z * work[W, s]
        norm += z * work[UNIT, s] * z
    carry[TRACE_NORM] = norm
    return z_w, norm
