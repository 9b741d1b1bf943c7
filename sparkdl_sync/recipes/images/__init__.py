"""Learning from images: their encoder, and the built-in and pretrained models."""
