"""From raw records to prompts and answers."""
