"""Fitting UpliftBoosting: candidates on each shard, and then their blend."""
