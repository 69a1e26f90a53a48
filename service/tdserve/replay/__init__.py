"""Learning to predict a column of a CSV log, row by row. `run.replay_log` is the way in."""
