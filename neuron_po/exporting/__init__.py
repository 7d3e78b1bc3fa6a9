"""Adapter and merged packages, their card, and uploads to the Hub."""
