"""A module for each kind of column: how it is recognised, read, summarised and turned into tensors.

All of it works on Arrow arrays. torch is imported only where tensors are made, because the driver does without it.
"""
