"""Column scales, which make automatic steps independent of units.

A column's scale m is the second-largest size seen in it, so one outlier cannot move it. Values are clipped to 2m.
When m grows, what was learned along that column shrinks in proportion: it was learned with steps that were too long.
"""

from tdserve.learning.kernels.jit import Floats, inlined

TINY = 1e-100  # smaller values count as zero, so that 1 / m**2 is finite


@inlined
def size(value: float) -> float:
    return abs(value) if abs(value) > TINY else 0.0


@inlined
def is_unusual(phi: Floats, phi_next: Floats, scale: Floats, top: Floats) -> bool:
    """Whether a scale must grow or a value be clipped, which is rare once the columns are known."""
    unusual = False
    for j in range(len(phi)):
        x, m = abs(phi[j]), scale[j]
        unusual |= ((x > m) & (top[j] > m)) | (x > 2 * m) | (abs(phi_next[j]) > 2 * m)
    return unusual


@inlined
def take_in(phi: Floats, phi_next: Floats, scale: Floats, top: Floats, j: int) -> float:
    """Update column j's scale and clip its two values. Return the factor for what was learned along it."""
    x, old = size(phi[j]), scale[j]
    scale[j] = max(old, min(x, top[j]))
    top[j] = max(top[j], x)
    limit = 2 * scale[j]
    phi[j] = min(max(phi[j], -limit), limit)
    phi_next[j] = min(max(phi_next[j], -limit), limit)
    return float(old / scale[j]) if old > 0.0 else 1.0


@inlined
def raise_top(phi: Floats, top: Floats, j: int) -> None:
    """All that `take_in` would do for a row that is not unusual."""
    x = size(phi[j])
    top[j] = x if x > top[j] else top[j]


@inlined
def reciprocal(scale: float) -> float:
    return 1.0 / scale if scale > 0.0 else 0.0
