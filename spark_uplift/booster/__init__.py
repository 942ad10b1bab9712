"""Boosting curves and trees on rows in one process, for the adjustment and for UpliftBoosting."""
