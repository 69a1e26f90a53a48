"""The places in the diagnostics' arrays."""

# In a prediction's row of "stats".
EPISODES, TRUNCATIONS, CLIPPED, RHO_SUM, RHO_MAX, OFF_POLICY, STARTS, START_VALUE = range(8)
MAX_REWARD, MAX_DISCOUNT, MAX_INITIAL, IMPOSSIBLE, TD_SQUARE, TD_SUM = range(8, 14)
CHANGE, SIZE, INITIAL_SIZE, SETTLED = range(14, 18)
SCORED, ERROR_SQUARE, RETURN_MEAN, RETURN_VARIANCE = range(18, 22)
BREAKS, BREAK_SHARE, SAMPLED = range(22, 25)
USUAL_SQUARE, LONG_DISCOUNTS, LONG_WEIGHTS, LONG_SQUARES, LONG_SKETCHED, PROJECTED_ERROR = range(25, 31)
WATCHFUL = 31
STATS = 32

# In a prediction's row of a stream's "returns": the cohort that is filling, and the one that waits, with the return
# since it closed; then what is known of the last transition.
FILLING, WAITING = 0, 8
WAITED_RETURN, WAITED_DISCOUNT, IN_EPISODE = range(16, 19)
HAS_NEXT, NEXT_PRINT, AHEAD, LAST_GAMMA = range(19, 23)
STREAM_SCALARS = 23

RHO_ROUNDING = 1e-6  # a ratio further from 1 makes a session OFF_POLICY
CURVES = ("td_rmse", "return_rmse", "baseline_rmse", "start_value", "projected_error")  # the columns of "history"
