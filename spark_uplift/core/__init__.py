"""Binning, growing and estimating on numpy arrays. Nothing here imports pyspark."""
