"""One module for each kind of place that a table is read from and written to."""
