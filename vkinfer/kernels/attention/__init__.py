"""Fused attention, and the upkeep of its KV cache."""
