"""Where rows come from and go to: one `Table`, with an Arrow engine and a Spark engine."""
