"""Opening what earlier releases stored: a module for each format, which turns it into today's."""
