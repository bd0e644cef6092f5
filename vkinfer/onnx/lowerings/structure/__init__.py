"""Shapes, indexing, sequences, constants and control flow."""
