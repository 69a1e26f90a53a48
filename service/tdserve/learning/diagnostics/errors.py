"""One prediction's values and errors. A value is *impossible* if it is over 10 times what the rewards so far and
theta0 could add up to."""

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.diagnostics import places as at
from tdserve.learning.diagnostics import returns
from tdserve.learning.diagnostics.stretch import NO_DENORMAL, RECENT_STEPS, SAMPLE_EVERY, YOUNG, Stretch, bounded
from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.outcomes import discount, ends_episode
from tdserve.learning.kernels.rows import row_dot

RECENT_STARTS = 32  # episodes in the mean of their first values


@inlined
def take_in(rows: Stretch, column: int, broken: int, stats: Floats, stream: Floats, theta0: Floats) -> None:
    """`column` says which reward's, and `broken` has a bit set for each row that is a break."""
    max_reward, max_initial, max_discount = stats[at.MAX_REWARD], stats[at.MAX_INITIAL], stats[at.MAX_DISCOUNT]
    impossible, td_square, td_sum = stats[at.IMPOSSIBLE], stats[at.TD_SQUARE], stats[at.TD_SUM]
    possible = 0.0  # it only grows, so it is worked out anew only where it might matter
    in_episode, is_on_policy = stream[at.IN_EPISODE] != 0, not stats[at.OFF_POLICY]
    unscored = returns.load(stream)
    for row in range(rows.start, rows.stop):
        steps, reward, gamma = rows.steps + row + 1, rows.rewards[row, column], discount(rows.outcomes, row)
        value, error = rows.predictions[row, 2 * column + VALUE], rows.predictions[row, 2 * column + TD_ERROR]
        ahead, impossible = error - reward + value, impossible * (1 - 1 / RECENT_STEPS) + NO_DENORMAL
        if (
            len(theta0)
            or abs(value) + abs(error) + abs(reward) > possible
            or abs(reward) > max_reward
            or gamma > max_discount
        ):
            if len(theta0) and (steps <= YOUNG or steps % SAMPLE_EVERY == 0):
                max_initial = max(max_initial, abs(row_dot(rows.phi, row, theta0)))
            max_reward, max_discount = max(max_reward, abs(reward)), max(max_discount, gamma)
            possible = 10 * (max_reward * min(steps, 1 / (1 - max_discount)) + max_initial)
            if abs(value) > possible:
                impossible += (8.0 if abs(value) > 1000 * possible and steps > YOUNG else 1.0) / RECENT_STEPS
            bound = possible if impossible <= 0.5 else 1e120  # one wild prediction must not swamp the averages
            value, ahead, error = bounded(value, bound), bounded(ahead, bound), bounded(error, bound)
        square = error * error
        td_sum += square
        td_square += (square - td_square) * (1 / steps if steps < RECENT_STEPS else 1 / RECENT_STEPS)
        if not in_episode:
            stats[at.STARTS] = min(stats[at.STARTS] + 1, RECENT_STARTS)
            stats[at.START_VALUE] += (value - stats[at.START_VALUE]) / stats[at.STARTS]
        in_episode = not ends_episode(rows.outcomes, row)
        if is_on_policy:
            if (broken >> (row - rows.start)) & 1:
                unscored = returns.close(stats, stream, unscored, True)
            unscored = returns.follow(unscored, value, reward, gamma, ahead)
            if not in_episode or unscored.waited_discount < returns.NEGLIGIBLE:
                unscored = returns.close(stats, stream, unscored, not in_episode)
    returns.store(stream, unscored)
    stats[at.MAX_REWARD], stats[at.MAX_INITIAL], stats[at.MAX_DISCOUNT] = max_reward, max_initial, max_discount
    stats[at.IMPOSSIBLE], stats[at.TD_SQUARE], stats[at.TD_SUM] = impossible, td_square, td_sum
    stream[at.IN_EPISODE], stream[at.LAST_GAMMA] = in_episode, discount(rows.outcomes, rows.stop - 1)
