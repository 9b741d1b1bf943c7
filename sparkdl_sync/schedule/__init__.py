"""Pure arithmetic, with no I/O: the data order, schedules and the placement of ranks."""
