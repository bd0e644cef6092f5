"""A model in memory: its graph, its types, and the registry of lowerings."""
