"""What is remembered of each signal, and what a reading of it turns out to be."""

from tdserve.learning.signals.records import record

# A reading's status. The next that is not missing settles those in doubt: they were glitches if it is AFTER_GLITCH,
# the start of the new level if it is JUMP, and real if it is USED.
USED, MISSING, CODE, DOUBTED, JUMP, AFTER_GLITCH = range(6)

OPEN = 3  # one glitch makes two changes, so the smallest of three is real
LONGEST_OPENING = OPEN + 1  # changes that wait for one of the usual size

SIGNAL = record(
    "readings",  # taken in, up to a memory's worth
    "opening",  # changes that have only set the scale; OPEN once there is one
    "still",  # equal readings since the last of those, and before it
    "still_before",
    "level",  # the last reading, moved on by its momentum while readings are missing
    "last",  # the last reading taken in
    "gap",  # rows since then
    "usual_gap",
    "lost",  # rows lost in holes since then
    "trial",  # readings left in which to see whether it was shifted in a hole
    "low",  # the range of real readings, which moves with each jump
    "high",
    "changes",  # that were not zero, up to a memory's worth
    "square",  # their mean square
    "largest",
    "risen",  # travel in each direction
    "fallen",
    "moving",  # the share of readings that changed
    "resting",  # the share of readings at `low`
    "pace",  # the level's last change
    "rate",  # the last real change, for each row that it took
    "rate_square",  # the mean of its square, and of its product with the one before
    "rate_product",
    "code",  # the last one that it sent
    "doubts",  # readings in doubt
    "suspect",  # the last of them
    "excess",  # of that over the level, and of the one before it
    "earlier_excess",
    "glitches",
    "plausible_glitches",  # those in or near the range
    "glitch",  # the last one's excess over the level
    "since_glitch",  # rows
    "spikes",  # the share of readings that were glitches upwards, less those downwards
    "jumps",  # the evidence that they are a habit
    "size",  # of the last one
    "jump",  # the same with its sign, until another undoes it
    "stay",  # changes since
    "worth",  # the rows that the past will count for, if the next change shows that the jump was no passing fault
    "away",  # rows since
    "offset",  # the sum of the jumps that are left out of the averages
    "origin",  # the level before them
)
STEP = record(
    "status",
    "level",  # to predict from; NaN before the first reading
    "width",  # of the range
    "reward",  # the change to learn; NaN if it is unknown
    "overdue",  # by how many rows a reading is, or was
    "guessable",  # how many such rows may be guessed for learning
    "drift",  # the change that momentum led one to expect
    "surprise",  # the rest of the change
    "span",  # rows over which the surprise came about
    "lost",  # those of them that were lost in a hole
    "excess",  # of the last reading over the level then, where it was doubted and has proved real
    "earlier_excess",  # and of the one before
    "jump",  # a change that is left out of the averages
    "restores",  # whether those changes have proved real
    "forgets",  # whether those before this one never will
    "oldest",  # the most rows that the past should count for in the signal's mean
    "burst",  # whether readings far out of the range have just proved real
    "stale",  # whether the averages are likely to be far out of date
)
