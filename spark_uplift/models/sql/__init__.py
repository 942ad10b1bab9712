"""A model as a SELECT, for scoring inside a warehouse. Nothing here imports pyspark."""
