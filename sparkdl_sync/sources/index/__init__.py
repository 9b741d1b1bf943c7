"""Finds every file of a source, inside archives too, and reads any of them at random."""
