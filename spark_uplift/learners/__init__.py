"""From binned rows to a fitted tree, forest or boosting model."""
