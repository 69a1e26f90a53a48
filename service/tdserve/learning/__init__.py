"""The learners: settings, batches, update rules and diagnostics. Nothing here does I/O."""
