"""`jit` and `grad`: they trace a Python function once, and replay the trace for as long as its guards hold.

The terms are those of torch.compile. A source says where a value comes from, such as a global or an attribute of an
argument. A guard checks that the value at a source is still what the trace assumed. A side effect is a change that the
function makes to Python state, which a replay would not repeat.

Unlike torch.compile, no bytecode is interpreted. `search` finds the sources before the call, `traced_call` then runs
the function itself on traced tensors, and `jitting` caches the result.
"""
