"""The Python client of tdserve."""
