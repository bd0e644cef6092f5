"""Turns what kernels report, an index out of range or a float16 overflow, into exceptions."""
