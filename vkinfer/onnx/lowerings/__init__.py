"""The lowerings, which express ONNX operators in `vkinfer.ops`. The registry imports every module in this package."""
