"""Reads an ONNX file into a flat, sorted list of nodes."""
