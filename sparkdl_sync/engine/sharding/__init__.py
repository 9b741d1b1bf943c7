"""Divides the state of training among the workers. Each large tensor, whole, has one owner."""
