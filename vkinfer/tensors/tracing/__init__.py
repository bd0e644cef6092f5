"""`jit` and `grad`: they trace a Python function, and guard the trace with all that the function can read."""
