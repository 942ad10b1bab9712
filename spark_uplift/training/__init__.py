"""From a source of binned rows to a fitted model. Nothing here imports pyspark."""
