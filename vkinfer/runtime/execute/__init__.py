"""Runs a compiled plan: binds its buffers, copies feeds in, submits it, and reads the results back."""
