"""Turns a source of files or rows into a dataset."""
