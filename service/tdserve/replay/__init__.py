"""Runs a session of signals over a CSV log, and scores its predictions. `run.replay_log` is the way in."""
