"""An experiment's columns: its arms, the checks on them, a sample of its rows, and the test split."""
