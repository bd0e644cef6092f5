"""Arithmetic, activations, reductions, matrix multiplication and random numbers."""
