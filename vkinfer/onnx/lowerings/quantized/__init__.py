"""Quantisation, and the operators that take quantised values."""
