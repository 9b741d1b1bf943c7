"""The recipe `tabular`."""
