"""The in-process engine: Arrow batches, worked on by threads."""
