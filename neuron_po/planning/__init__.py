"""All that follows from a job with no weights: its setup, cost and shapes."""
