"""`Recipe`, its registry, and a folder for each kind of task."""
