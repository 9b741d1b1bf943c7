"""The built-in optimizers, and the saving of any optimizer's state."""
