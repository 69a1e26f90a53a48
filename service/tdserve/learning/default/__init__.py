"""The learners that `auto` picks, and the screen for glitches in front of them."""
