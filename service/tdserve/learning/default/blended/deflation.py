"""Takes early blunders out of the shadows.

The shadows are paid the TD errors of the weights of the time. Those of the first weights can be thousands of times the
noise, and would widen every standard error for good. So the shadows shrink while their mean squared error is well above
the recent one, unless that is because the rewards were larger too, as when a rare prize has not come again.
"""

import math

from tdserve.learning.default.blended.sums import OUT_LAYERS
from tdserve.learning.kernels.jit import INT, OUT_VECTOR, VECTOR, Floats, inlined, kernel

ENERGIES = 5  # sums of squares: of TD errors and of rewards, over all rows and over recent ones; and those rows
ERRORS, REWARDS, RECENT_ERRORS, RECENT_REWARDS, RECENT_ROWS = range(ENERGIES)
RECENCY = 4  # a recent row's weight is its share of the way to the newest, to this power
EXCESS = 1.5  # times the recent mean square. With less, chance alone would wear the shadows down
LEAST = 1e-12  # of the rewards' squares, or in noiseless data rounding errors would stand out from the shadows


@inlined
def deflate(shadows: Floats, reward: int, energies: Floats, learned: int) -> None:
    errors, rewards = energies[RECENT_ERRORS] / energies[RECENT_ROWS], energies[RECENT_REWARDS] / energies[RECENT_ROWS]
    lull = max(energies[REWARDS] / learned - rewards, 0.0)
    allowed = EXCESS * learned * (errors + lull * max(1.0, errors / (rewards + 1e-300))) + LEAST * energies[REWARDS]
    if energies[ERRORS] > allowed:
        factor, energies[ERRORS] = math.sqrt(allowed / energies[ERRORS]), allowed
        for layer in shadows:
            for shadow in layer:
                for j in range(shadow.shape[1]):
                    shadow[reward, j] *= factor


@inlined
def record(energies: Floats, errors: Floats, paid: Floats, rho: Floats, learned: int) -> None:
    """Count a block's TD errors and rewards, as it joins the shadows."""
    of_errors = of_rewards = 0.0
    for t in range(len(errors)):
        of_errors += (rho[t] * errors[t]) ** 2
        of_rewards += (rho[t] * paid[t]) ** 2
    kept = (learned / (learned + len(errors))) ** RECENCY
    energies[ERRORS] += of_errors
    energies[REWARDS] += of_rewards
    energies[RECENT_ERRORS] = kept * energies[RECENT_ERRORS] + of_errors
    energies[RECENT_REWARDS] = kept * energies[RECENT_REWARDS] + of_rewards
    energies[RECENT_ROWS] = kept * energies[RECENT_ROWS] + len(errors)


@kernel(OUT_LAYERS, OUT_VECTOR, VECTOR, VECTOR, VECTOR, INT)
def deflate_and_record(
    shadows: Floats, energies: Floats, errors: Floats, paid: Floats, rho: Floats, learned: int
) -> None:
    """For a single reward."""
    if learned:
        deflate(shadows, 0, energies, learned)
    record(energies, errors, paid, rho, learned)
