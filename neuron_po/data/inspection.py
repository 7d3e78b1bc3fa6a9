"""Moved to checks.py."""

from neuron_po.data.checks import show, summary  # noqa: F401
