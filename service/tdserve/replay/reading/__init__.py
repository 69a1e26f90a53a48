"""Turns a CSV log, as spreadsheets and loggers save it, into readings. `log.open_log` is the way in."""
