"""Where sessions are kept: a checkpoint and a journal for each, on SQLite or PostgreSQL."""
