"""The O(k) update rules. With z the trace, each of them moves theta and w along z, phi and phi_next only.

Notation: g is the transition's discount, L the trace decay, delta = r + g theta.phi_next - theta.phi.
"""

from typing import NamedTuple

from tdserve.learning.algorithms.stepping import FOLLOW_ON, LAST_DISCOUNT, LAST_VALUE
from tdserve.learning.kernels.jit import Floats, inlined

TD, GTD, GTD2, TDC, ETD, TRUE_ONLINE = range(6)


class Seen(NamedTuple):
    """The scalars of one transition, all from before its update."""

    rho: float
    g: float
    decay: float  # L
    value: float  # theta.phi
    delta: float
    phi_w: float
    z_w: float


class Move(NamedTuple):
    """theta += alpha (z * z + phi * phi + phi_next * phi_next);  w += beta (w_z * z + w_phi * phi)."""

    z: float
    phi: float
    phi_next: float
    w_z: float
    w_phi: float


@inlined
def trace_weights(
    rule: int, rho: float, decay: float, alpha: float, phi_z: float, carry: Floats
) -> tuple[float, float]:
    """The two factors of z = keep * z + add * phi."""
    keep = rho * carry[LAST_DISCOUNT] * decay
    if rule == ETD:  # F = rho_prev g_prev F + 1, of which the carry holds rho_prev F
        follow_on = carry[LAST_DISCOUNT] * carry[FOLLOW_ON] + 1
        carry[FOLLOW_ON] = rho * follow_on
        return keep, rho * (decay + (1 - decay) * follow_on)
    if rule == TRUE_ONLINE:  # the dutch trace, which holds the step size
        return keep, alpha * rho * (1 - keep * phi_z)
    return keep, rho


@inlined
def move(rule: int, s: Seen, alpha: float, carry: Floats) -> Move:
    if rule in (TD, ETD):
        # theta += alpha delta z
        return Move(s.delta, 0.0, 0.0, 0.0, 0.0)
    if rule == TRUE_ONLINE:
        # theta += delta z + (theta.phi - v) (z - alpha rho phi), where v is the last transition's theta.phi_next
        drift = s.value - carry[LAST_VALUE]
        return Move((s.delta + drift) / alpha, -drift * s.rho, 0.0, 0.0, 0.0)
    if rule == GTD:
        # theta += alpha rho (phi.w) (phi - g phi_next);  w += beta (rho delta phi - w), whose last term is a decay
        return Move(0.0, s.rho * s.phi_w, -s.g * s.rho * s.phi_w, s.delta, 0.0)
    # Both others have w += beta (delta z - (phi.w) phi), and this term along phi_next:
    correction = -s.g * (1 - s.decay) * s.z_w
    if rule == GTD2:
        # theta += alpha ((phi.w) phi - g (1 - L) (z.w) phi_next), with rho on the first term too where L = 0
        return Move(0.0, s.phi_w if s.decay > 0 else s.rho * s.phi_w, correction, s.delta, -s.phi_w)
    # TDC: theta += alpha (delta z - g (1 - L) (z.w) phi_next)
    return Move(s.delta, 0.0, correction, s.delta, -s.phi_w)
