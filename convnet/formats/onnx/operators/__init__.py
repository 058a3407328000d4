"""Converts ONNX's operators to layers. To add one, write its converter and list it in its module's table."""
