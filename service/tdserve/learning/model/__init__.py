"""A session's state in memory: how a batch changes it, and what can be asked of it."""
