"""Cross-fitted baselines and propensities, which make any experiment a clean and quiet one."""
