"""Sorting, scans and non-maximum suppression."""
