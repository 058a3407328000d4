"""Maps ONNX's tensors, of any rank and axis order, to layers, which have channels, rows and columns."""
