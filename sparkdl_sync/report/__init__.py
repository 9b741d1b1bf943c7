"""Ways to look at a run. Each is a view of its events, and changes nothing."""
