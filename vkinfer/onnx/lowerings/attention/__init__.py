"""Attention operators and rotary embeddings."""
