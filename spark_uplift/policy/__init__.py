"""Prices, and choosing an action for each row within a budget."""
