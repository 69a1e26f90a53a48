"""The screen for glitches that stands before the default learners."""

from tdserve.learning.default.screen.screened import Screened

__all__ = ["Screened"]
