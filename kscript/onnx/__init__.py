"""ONNX networks as graphs. This needs the `onnx` extra."""
