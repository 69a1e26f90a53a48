"""From the bytes of messages to batches, and from replies to bytes."""
