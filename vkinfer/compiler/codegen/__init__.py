"""From a graph to launches: memory layout, fusion of elementwise operations, and storage precision."""
