"""Sets, scores and statistics for `evaluate`."""
