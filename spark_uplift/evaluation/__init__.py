"""From scores to a decision: experiment checks, curves, policies and budgeted audiences."""
