"""Reads model files, external data, tensors and attributes."""
