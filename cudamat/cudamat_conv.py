"""Provides the Toronto fork's `cudamat_conv`: convolutions with shared or local filters, pools and norms.

Its layouts and rules are those of `cudamat_conv_gemm`. Local filters have the shape4d (F, KX, KY, C * MX * MY), for MX
by MY windows, and are the array [MY][MX][C][KY][KX][F] in C order.
"""

from cudamat.images.convolution import AddAtAllLocs, AddUpAllLocs, convDown, convUp, localDown, localOutp, localUp
from cudamat.images.convolution import convOutp_in_tiles as convOutp
from cudamat.images.descriptions import DivUp
from cudamat.images.norms import (
    ContrastNorm,
    ContrastNormCrossMap,
    ContrastNormCrossMapUndo,
    ContrastNormUndo,
    ResponseNorm,
    ResponseNormCrossMap,
    ResponseNormUndo,
    convContrastNormCrossMap,
)
from cudamat.images.norms import ResponseNormCrossMapUndo_with_acts as ResponseNormCrossMapUndo
from cudamat.images.pooling import AvgPool, AvgPoolUndo, MaxPool, MaxPoolUndo

__all__ = [
    "AddAtAllLocs", "AddUpAllLocs", "AvgPool", "AvgPoolUndo", "ContrastNorm", "ContrastNormCrossMap",
    "ContrastNormCrossMapUndo", "ContrastNormUndo", "DivUp", "MaxPool", "MaxPoolUndo", "ResponseNorm",
    "ResponseNormCrossMap", "ResponseNormCrossMapUndo", "ResponseNormUndo", "convContrastNormCrossMap", "convDown",
    "convOutp", "convUp", "localDown", "localOutp", "localUp",
]  # fmt: skip
