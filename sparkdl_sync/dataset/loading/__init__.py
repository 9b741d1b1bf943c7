"""Reads and decodes batches ahead of training, in threads or processes."""
