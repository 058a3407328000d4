"""Holds a file for each op, with its shape rule, its gradient, its lowering to launches and its ONNX form."""
