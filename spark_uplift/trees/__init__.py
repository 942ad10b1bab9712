"""The one grower: estimands, histograms, criteria and splits, and routing rows through trees."""
