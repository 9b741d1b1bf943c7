"""What every recipe shares: the meaning of a model's outputs, the losses and the metrics."""
