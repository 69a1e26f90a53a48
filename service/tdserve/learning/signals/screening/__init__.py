"""Tells each signal's real changes from missing-value codes, glitches and jumps such as a meter's reset."""
