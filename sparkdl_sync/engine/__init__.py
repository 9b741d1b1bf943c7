"""What a worker does: steps, evaluation, checkpoints and export."""
