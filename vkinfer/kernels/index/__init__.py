"""Gathers, scatters and the checking of their indices."""
