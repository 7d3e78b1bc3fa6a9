"""The three programs, the one loop that runs them, and what a run keeps."""
