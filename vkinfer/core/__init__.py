"""Dtypes, shapes, errors and the graph of primitives. It depends on neither Vulkan nor ONNX."""
