"""From feature values to one byte each, in blocks of rows that are dealt into bags."""
