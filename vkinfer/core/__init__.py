"""Dtypes, shapes, errors and the graph of primitives. Knows nothing of Vulkan or ONNX."""
