"""A user's own model, loss, optimizer and metrics."""
