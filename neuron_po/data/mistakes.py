"""Moved to checks.py."""

from neuron_po.data.checks import warnings  # noqa: F401
