"""`w_decay` "auto": TDRC, which is as quick as TD, until the values run away; then GTD2, which is stable on any data.

A true value rises on average by no more than a reward in one step. So the mean of rho v (v - g v_next), which is
theta.A theta, is at least -max|r| times the mean of rho |v|. Below that the values are feeding on each other, and GTD2
takes over until theta.A theta is positive again. If that takes long or keeps happening, it stays for good.
"""

from tdserve.learning.algorithms.gradient.working_set import TOTALS
from tdserve.learning.kernels.jit import Floats, inlined

BALANCE, MAX_REWARD, ALARMED, GUARDED_TOTALS = range(TOTALS, TOTALS + 4)  # more places in `totals`, and their number
SPAN = 100  # transitions in the moving average
PATIENCE = 1000  # alarmed transitions after which there is no way back
FORGIVEN = 0.01  # of one of those, for each calm one


@inlined
def is_alarmed(totals: Floats, reward: float, rho: float, value: float, ahead: float) -> bool:
    """Take in a transition, and say whether GTD2 is to learn it. `ahead` is g v_next."""
    if totals[ALARMED] > PATIENCE:
        return True
    totals[MAX_REWARD] = max(totals[MAX_REWARD], abs(reward))
    allowance = abs(value) * totals[MAX_REWARD] if totals[BALANCE] >= 0.0 else 0.0
    totals[BALANCE] += (rho * (value * (value - ahead) + allowance) - totals[BALANCE]) * (1 / SPAN)
    alarmed = bool(totals[BALANCE] < 0.0)
    totals[ALARMED] = totals[ALARMED] + 1 if alarmed else max(totals[ALARMED] - FORGIVEN, 0.0)
    return alarmed
