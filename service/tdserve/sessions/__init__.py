"""Named learners: the order of their work, streams and sequence numbers, limits, and keeping them stored."""
