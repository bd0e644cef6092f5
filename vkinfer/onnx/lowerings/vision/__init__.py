"""Resizing, sampling, detection and image decoding."""
