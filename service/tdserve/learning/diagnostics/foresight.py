"""Whether TD errors can still be foretold. At the TD solution, no function of the features' span foretells them.

Each *test* sums the products of a TD error with a guess that was made before it, over a fading window. Luck leaves
such a sum within a few times the root of the summed squares, however rare or heavy-tailed the errors are.

Off-policy, the *projected error* is the size of what the features foretell of the TD errors: the root of the mean
squared projected Bellman error. It is that of remembered weights, since weights that chase the errors would hide it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import TD_ERROR, VALUE
from tdserve.learning.diagnostics import places as at
from tdserve.learning.diagnostics import sketch
from tdserve.learning.diagnostics.stretch import BLOCK, LONGEST, YOUNG, Stretch, bounded, remembered_values
from tdserve.learning.kernels.jit import Floats, inlined
from tdserve.learning.kernels.outcomes import discount
from tdserve.learning.kernels.rows import add_scaled, dot
from tdserve_client.batch import RHO

# The guesses: the row's value, over a short and a long window; and a regression on its sketch. The last test is of
# the errors' size, which rises after any change, also one that neither guess can see among many features.
BY_VALUE, BY_VALUE_LONG, BY_SKETCH, BY_SIZE = range(4)
TESTS = 4
COUNT, PRODUCTS, PRODUCT_SQUARES, GUESS_SQUARES = range(4)  # a test's sums
SUMS = 4

# A prediction's slopes: the sum of error times sketch over the short window, the regression from that, and the same
# sum over the long window for the errors of the remembered weights. Then a test for each column, with it as the guess.
SHORT, FITTED, LONG, COLUMN_PRODUCTS, COLUMN_SQUARES = range(5)
SLOPES = 5

SHORT_KEEP = math.exp(-LONGEST / 256)  # a change shows within a few hundred rows, and is forgotten within a thousand
LARGEST = 1e60  # of an error or a guess, so that the squares of products stay finite
LUCK = 3.5  # standard errors, which a normal sum passes once in 2,000 looks
COLUMN_LUCK = 3.7  # and the largest of 32 once in 150
HINT, GROWN = 1.5, 1.15  # standard errors, or times the usual squared error: steady data passes either rarely
MATTERS = 0.05  # of the values' size: a smaller error in them is no reason to go on


@inlined
def _add(sums: Floats, count: float, products: float, product_squares: float, guess_squares: float) -> None:
    sums[COUNT] += count
    sums[PRODUCTS] += products
    sums[PRODUCT_SQUARES] += product_squares
    sums[GUESS_SQUARES] += guess_squares


@inlined
def _weighted_error(rows: Stretch, row: int, reward: int) -> float:
    """0 past the stretch's end."""
    if row >= rows.stop:
        return 0.0
    return bounded(rows.outcomes[row, RHO] * rows.predictions[row, 2 * reward + TD_ERROR], LARGEST)


@inlined
def test_values(rows: Stretch, reward: int, stats: Floats, tests: Floats) -> None:
    products = product_squares = guess_squares = squares = excess_squares = weights = discounts = 0.0
    count, usual = float(rows.stop - rows.start), 2 * stats[at.USUAL_SQUARE]
    for row in range(rows.start, rows.stop):
        rho = rows.outcomes[row, RHO]
        value = bounded(rows.predictions[row, 2 * reward + VALUE], LARGEST)
        error = bounded(rho * rows.predictions[row, 2 * reward + TD_ERROR], LARGEST)
        products += error * value
        product_squares += (error * value) ** 2
        guess_squares += value * value
        squares += error * error
        excess_squares += (error * error - usual) ** 2
        weights, discounts = weights + rho, discounts + rho * discount(rows.outcomes, row)
    _add(tests[BY_VALUE], count, products, product_squares, guess_squares)
    _add(tests[BY_VALUE_LONG], count, products, product_squares, guess_squares)
    if usual:
        _add(tests[BY_SIZE], count, squares - count * usual, excess_squares, count)
    stats[at.LONG_SQUARES] += squares
    stats[at.LONG_WEIGHTS] += weights
    stats[at.LONG_DISCOUNTS] += discounts


@inlined
def test_columns(rows: Stretch, reward: int, slopes: Floats) -> None:
    """Few enough features to be their own sketch are each tried on every row, which finds the faintest changes."""
    phi, width, products, squares = rows.phi, rows.width, slopes[COLUMN_PRODUCTS], slopes[COLUMN_SQUARES]
    if width > sketch.WIDTH:
        return
    if len(phi.indptr):
        for row in range(rows.start, rows.stop):
            for entry in range(phi.indptr[row], phi.indptr[row + 1]):
                product = _weighted_error(rows, row, reward) * phi.values[entry]
                products[phi.indices[entry]] += product
                squares[phi.indices[entry]] += product * product
        return
    for row in range(rows.start, rows.stop, 4):  # four at a time, as writing the sums costs more than the rest
        a, b = _weighted_error(rows, row, reward), _weighted_error(rows, row + 1, reward)
        c, d = _weighted_error(rows, row + 2, reward), _weighted_error(rows, row + 3, reward)
        w, x = phi.values[row * width :], phi.values[min(row + 1, rows.stop - 1) * width :]
        y, z = phi.values[min(row + 2, rows.stop - 1) * width :], phi.values[min(row + 3, rows.stop - 1) * width :]
        for j in range(width):
            products[j] += a * w[j] + b * x[j] + c * y[j] + d * z[j]
            squares[j] += (a * w[j]) ** 2 + (b * x[j]) ** 2 + (c * y[j]) ** 2 + (d * z[j]) ** 2


@inlined
def regress_on_sketch(
    rows: Stretch,
    stats: Floats,
    tests: Floats,
    slopes: Floats,
    sketched: Floats,
    recent: Floats,
    values: Floats,
    was_off_policy: bool,
) -> None:
    """On-policy, an eighth of the rows is enough until a test gives a hint; and fewer for the outer products."""
    is_off_policy, is_watchful, x = was_off_policy, False, sketched[-1]
    for reward in range(len(stats)):
        is_watchful |= stats[reward, at.WATCHFUL] != 0
    is_sampled = not (is_watchful or stats[0, at.OFF_POLICY])
    sampled_until = rows.start + LONGEST // 8 - (rows.steps + rows.start) % LONGEST
    for row in range(rows.start, min(rows.stop, sampled_until) if is_sampled else rows.stop):
        rho, place = rows.outcomes[row, RHO], (rows.steps + row) & (LONGEST - 1)
        is_off_policy |= abs(rho - 1) > at.RHO_ROUNDING
        is_usual = is_off_policy or place < LONGEST // 8
        if not (is_usual or is_watchful):
            continue
        gamma, weight = discount(rows.outcomes, row), 1.0 if is_usual else 0.0
        if rows.steps + row >= YOUNG and not is_off_policy:
            weight *= 8 * (place == 0)
        sketch.take_in(sketched, rows.phi, row, rows.width, weight)
        is_projected = is_off_policy and rho != 0 and len(recent) == rows.width
        if is_projected:
            remembered_values(rows.phi, row, rows.width, recent, values[0])
            remembered_values(rows.phi_next if gamma else rows.phi, row, rows.width, recent, values[1])
        for reward in range(len(stats)):
            if not (is_usual or stats[reward, at.WATCHFUL]):
                continue
            error = _weighted_error(rows, row, reward)
            guess = bounded(dot(x, slopes[reward, FITTED]), LARGEST)
            _add(tests[reward, BY_SKETCH], 1.0, error * guess, (error * guess) ** 2, guess * guess)
            add_scaled(slopes[reward, SHORT], error, x)
            stats[reward, at.LONG_SKETCHED] += weight
            if is_projected:
                error = rows.rewards[row, reward] + gamma * values[1, reward] - values[0, reward]
                add_scaled(slopes[reward, LONG], bounded(rho * error, LARGEST), x)


@inlined
def fade(stats: Floats, tests: Floats, slopes: Floats, sketched: Floats, steps: int) -> None:
    """Due after every LONGEST rows. The long window spans a quarter of the session's life."""
    long_keep = 1 - LONGEST / max(steps / 4, YOUNG)
    period = BLOCK if stats[0, at.OFF_POLICY] or steps <= YOUNG else YOUNG
    if steps % period == 0:
        sketch.refactor(sketched, long_keep ** (period / LONGEST))
    for reward in range(len(stats)):
        own, fitted = stats[reward], slopes[reward, FITTED]
        own[at.USUAL_SQUARE] = own[at.LONG_SQUARES] / tests[reward, BY_VALUE_LONG, COUNT]
        for place in range(at.LONG_DISCOUNTS, at.LONG_SKETCHED + 1):
            own[place] *= long_keep
        for column in range(len(fitted)):
            slopes[reward, SHORT, column] = SHORT_KEEP * slopes[reward, SHORT, column] + 1e-200  # never a denormal
            slopes[reward, LONG, column] *= long_keep
            slopes[reward, COLUMN_PRODUCTS, column] = SHORT_KEEP * slopes[reward, COLUMN_PRODUCTS, column] + 1e-200
            slopes[reward, COLUMN_SQUARES, column] = SHORT_KEEP**2 * slopes[reward, COLUMN_SQUARES, column] + 1e-200
        for test in range(TESTS):
            keep = long_keep if test == BY_VALUE_LONG else SHORT_KEEP
            for place in range(SUMS):
                kept = tests[reward, test, place] * (keep * keep if place == PRODUCT_SQUARES else keep)
                tests[reward, test, place] = kept if abs(kept) > 1e-290 else 0.0
        if own[at.OFF_POLICY] and steps % BLOCK == 0:
            sketch.whiten(sketched, slopes[reward, LONG], fitted)
            own[at.PROJECTED_ERROR] = math.sqrt(min(dot(fitted, fitted), 1e300) / max(own[at.LONG_SKETCHED], 1.0))
        by_sketch, by_size = tests[reward, BY_SKETCH], tests[reward, BY_SIZE]
        has_grown = by_size[PRODUCTS] > (GROWN - 2) * own[at.USUAL_SQUARE] * by_size[COUNT]
        own[at.WATCHFUL] = has_grown or by_sketch[PRODUCTS] > HINT * math.sqrt(by_sketch[PRODUCT_SQUARES])
        if own[at.WATCHFUL] or steps % BLOCK == 0:
            sketch.regress(sketched, slopes[reward, SHORT], fitted)


def are_foretold(stats: Floats, tests: Floats, slopes: Floats, sketched: Floats) -> NDArray[np.bool_]:
    """For each prediction: whether some test is past luck, by enough to matter to the values."""
    count, products, product_squares, guess_squares = tests.transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        foretold = np.abs(products) / np.sqrt(count * guess_squares)
        foretold[:, BY_SIZE] = np.sqrt(products[:, BY_SIZE] / count[:, BY_SIZE])  # NaN where the errors have shrunk
        # An error at every step adds up over the horizon. Values that have all but left theta0 for 0 have no size.
        horizons = 1 / np.fmax(1 - stats[:, at.LONG_DISCOUNTS] / stats[:, at.LONG_WEIGHTS], 1e-4)
        sizes = np.fmax(np.sqrt(guess_squares[:, BY_VALUE] / count[:, BY_VALUE]), MATTERS * stats[:, at.MAX_INITIAL])
        matters = (MATTERS * sizes / horizons)[:, None]
        by_guess = (np.abs(products) > LUCK * np.sqrt(product_squares)) & (foretold > matters)
        columns, spreads = (
            np.abs(slopes[:, COLUMN_PRODUCTS]),
            np.sqrt(sketched.diagonal() / stats[:, [at.LONG_SKETCHED]]),
        )
        is_real = columns > COLUMN_LUCK * np.sqrt(slopes[:, COLUMN_SQUARES])
        by_column = is_real & (columns > matters * spreads * count[:, [BY_VALUE]])
        found: NDArray[np.bool_] = by_guess.any(axis=1) | by_column.any(axis=1)
    return found
