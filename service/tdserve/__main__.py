"""`python -m tdserve`."""

from tdserve.cli import main

main()
