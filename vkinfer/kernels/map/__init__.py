"""Elementwise kernels, random numbers, and the views that need no kernel."""
