"""A run's life on the driver: its data, its attempts and its end; also sweeps and forecasts."""
