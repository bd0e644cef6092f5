"""Reading ONNX models and lowering their operators to primitives."""
