"""Traces a loaded graph by calling the lowering of each node."""
