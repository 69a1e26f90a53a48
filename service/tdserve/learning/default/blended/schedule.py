"""When blocks end and solves are made, and how long the memories are. None of it depends on the rewards."""

from tdserve.learning.kernels.jit import inlined

# The entries of state["counts"]: rows in the sums, rows in the block, rows in the sums at the last solve, rows that
# were not all zeros, and the columns that had been active by the last solve.
LEARNED, PENDING, SOLVED_AT, USED, LIVE = range(5)
FIRST_BLOCK, USUAL_BLOCK = 8, 256  # few rows at first, for early answers; then enough for matrix products to pay
OLD_AGE, FEW_FEATURES = 25_000, 64  # then blocks double, since their overhead is most of the cost
WIDE = 600  # active columns, from which a solve takes tens of milliseconds
AGES = 4  # all rows, and three shorter memories


def block_length(learned: int, features: int) -> int:
    if learned >= OLD_AGE and features <= FEW_FEATURES:
        return 2 * USUAL_BLOCK
    return USUAL_BLOCK if learned >= 8 * USUAL_BLOCK else max(learned // 8, FIRST_BLOCK)


def rows_between_solves(learned: int, live: int) -> float:
    """A solve costs about as much as 4k dense rows, and far more sparse ones, so wide sessions wait longer."""
    if live > WIDE and 2 * learned < live:  # so few rows settle little
        return 3 * learned
    young = learned * min(max(0.2, live / WIDE), 1)
    old = max(4 * live, min(learned / 10, live**2 / 32))
    return min(young, old)


def has_short_memories(learned: int, live: int) -> bool:
    """Whether a part of the rows is enough to fit the weights."""
    return learned >= (4 if live > WIDE else 2) * live


@inlined
def is_settled(learned: int, live: int) -> bool:
    """Whether the weights are past their first swings."""
    return learned >= max(2 * USUAL_BLOCK, 16 * live)


@inlined
def memory(age: int, learned: int, live: int) -> float:
    """In rows: from half of all rows at age 0 down to a block, or to 2k, since fewer cannot fit k weights."""
    return float(learned / 2 * min(1.0, 2 * max(USUAL_BLOCK, 2 * live) / learned) ** (age / (AGES - 1)))
