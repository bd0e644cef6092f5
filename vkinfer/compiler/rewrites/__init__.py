"""Graph-to-graph passes, which replace patterns by primitives that have faster kernels."""
