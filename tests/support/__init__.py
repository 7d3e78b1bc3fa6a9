"""What the tests share: tiny models, a plain implementation, and real processes."""
