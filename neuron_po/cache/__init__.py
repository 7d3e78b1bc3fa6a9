"""The compile cache: its key, registry and manifests, their upkeep, and sharing."""
