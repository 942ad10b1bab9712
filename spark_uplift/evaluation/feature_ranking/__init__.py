"""Ranking features by how much the effect varies with them."""
