"""Builds what a machine or a cluster lacks: Horovod, and a packed environment."""
