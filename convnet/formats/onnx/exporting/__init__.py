"""Our networks as ONNX. See docs/importing.md."""
