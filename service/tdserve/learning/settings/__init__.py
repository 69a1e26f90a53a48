"""A session's settings: as given, and with every default filled in."""
