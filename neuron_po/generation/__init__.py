"""Answers that a model writes, here or through a server."""
