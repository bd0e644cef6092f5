"""Operators of old opsets, and the experimental ones that onnxruntime still runs."""
