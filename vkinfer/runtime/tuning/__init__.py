"""Profiles kernels, and autotunes their configurations."""
