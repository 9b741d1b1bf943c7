"""What a worker process runs: each kind of job, put together from a task and the engine."""
