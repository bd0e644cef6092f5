"""Traces a function, caches its plans, and decides which plan serves a call."""
