"""Learning from rows of numbers."""
