"""Allocates buffers from the heaps of a device."""
