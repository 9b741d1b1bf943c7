"""What is learnt: the encoders, models and objectives that make up a task, and exporting and scoring."""
