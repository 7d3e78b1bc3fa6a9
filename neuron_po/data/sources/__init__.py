"""From bytes to raw records."""
