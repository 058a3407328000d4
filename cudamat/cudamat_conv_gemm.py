"""Exports the Toronto fork's `cudamat_conv_gemm`, and adder layers. `cudamat.images` describes the layouts."""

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
