"""Try a small random copy of a model."""
