"""Knows a user's parts by what they compute, so that a change is noticed and a new spelling is not."""
