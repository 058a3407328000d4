"""Implements `cudamat_conv` and `cudamat_conv_gemm`, for images in Toronto ConvNet's layout.

Images are (N, X * Y * C) matrices whose `shape4d` is (N, X, Y, C): an array [C][Y][X][N] in C order. Filters are
(F, KX * KY * C), with shape4d (F, KX, KY, C). Time, if there is any, is the slowest axis, and is merged into C.
Throughout, targets = scaleTargets * targets + the result, and with a scale of 0 the targets are not read.
"""
