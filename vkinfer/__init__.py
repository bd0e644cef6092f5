"""Run ONNX models on any GPU with a Vulkan driver."""
