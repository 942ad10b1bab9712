"""The Spark shell: columns to arrays, passes over cached blocks, scoring and persistence."""
