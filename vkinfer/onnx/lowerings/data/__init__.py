"""Strings, n-grams and the preprocessing of tables."""
