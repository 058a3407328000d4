"""Provides the Toronto fork's `cudamat_conv_gemm`, and adder layers.

N images of X by Y pixels and C channels have the shape4d (N, X, Y, C), and are the array [C][Y][X][N] in C order. F
filters have the shape4d (F, KX, KY, C), and are the array [C][KY][KX][F]. Time, if there is any, is the slowest axis,
and multiplies C. Every pool follows the fields for time, so the `3D` pools are other names of the plain ones.

All sizes come from `shape4d`, even those of the outputs, and a window beyond the image sees only padding. One sample
may have up to 2^31 values, and a matrix any number. `hidSums` is the gradient of a layer's output. The functions set
targets = scaleTargets * targets + the result, and return None.

A convolution borrows up to 256 MiB from the pool for im2col, or more if one row of windows needs it.
"""

from cudamat.images.adder import adderAdapt, adderDown, adderOutp, adderUp
from cudamat.images.convolution import (
    AddAtAllLocs,
    AddAtAllLocs3D,
    AddUpAllLocs,
    AddUpAllLocs3D,
    convDown,
    convDown3D,
    convInnerp,
    convOutp,
    convOutp3D,
    convUp,
    convUp3D,
)
from cudamat.images.descriptions import DivUp
from cudamat.images.norms import (
    ContrastNorm,
    ContrastNormCrossMap,
    ContrastNormCrossMapUndo,
    ContrastNormUndo,
    ResponseNormCrossMap,
    ResponseNormCrossMapRprop,
    ResponseNormCrossMapUndo,
    convContrastNormCrossMap,
)
from cudamat.images.pooling import AvgPool, AvgPoolUndo, MaxPool, MaxPoolRprop, MaxPoolUndo

__all__ = [
    "AddAtAllLocs", "AddAtAllLocs3D", "AddUpAllLocs", "AddUpAllLocs3D", "AvgPool", "AvgPool3D", "AvgPool3DUndo",
    "AvgPoolUndo", "ContrastNorm", "ContrastNormCrossMap", "ContrastNormCrossMapUndo", "ContrastNormUndo", "DivUp",
    "MaxPool", "MaxPool3D", "MaxPool3DUndo", "MaxPoolRprop", "MaxPoolUndo", "ResponseNormCrossMap",
    "ResponseNormCrossMapRprop", "ResponseNormCrossMapUndo", "adderAdapt", "adderDown", "adderOutp", "adderUp",
    "convContrastNormCrossMap", "convDown", "convDown3D", "convInnerp", "convOutp", "convOutp3D", "convUp", "convUp3D",
]  # fmt: skip

MaxPool3D, AvgPool3D, MaxPool3DUndo, AvgPool3DUndo = MaxPool, AvgPool, MaxPoolUndo, AvgPoolUndo
