"""Converts the ONNX operators that change an image's resolution without weights."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.operators.operands import data_of
from convnet.formats.onnx.tensors.arrangement import Arrangement, whole, without
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError


class Target(NamedTuple):
    """Gives an axis's new size, and the scale that maps its coordinates if that is not the ratio of the sizes."""

    size: int
    scale: float | None = None


def _choice(node: Node, attribute: str, default: str, field: str) -> str:
    """Returns an attribute as a value of an enum of ResizeOp."""
    value = node.get(attribute, default)
    name = "LINEAR" if value == "bilinear" else value.upper()
    choices: Any = schema.Edge().resize.DESCRIPTOR.fields_by_name[field].enum_type
    if name not in choices.values_by_name:
        node.require(attribute, default)
    return name


def _targets(node: Node, x: View) -> dict[int, Target]:
    """Returns the targets of the axes that change."""
    shape, policy = (1, *x.shape), node.get("keep_aspect_ratio_policy", "stretch")
    axes = [range(x.rank)[axis] for axis in node.get("axes", list(range(x.rank)))]
    if node.opset < 7:
        scales = [1.0, 1.0, node.get("height_scale", 1.0), node.get("width_scale", 1.0)]
    else:
        scales = node.setting("scales", 1 if node.opset < 11 else 2, [])
    sizes = [] if scales else node.setting("sizes", 3, [])
    extents = np.array([shape[axis] for axis in axes], np.float32)  # ONNX Runtime computes the sizes in float32.
    if scales:
        sizes = np.floor(np.array(scales, np.float32) * extents).tolist()
    elif policy != "stretch":
        scale = {"not_larger": np.min, "not_smaller": np.max}[policy](np.array(sizes, np.float32) / extents)
        scales, sizes = [float(scale)] * len(axes), np.floor(scale * extents + 0.5).tolist()
    targets = {}
    for axis, size, scale in zip(axes, map(int, sizes), scales or [None] * len(axes), strict=True):
        if size < 1:
            raise ConvnetError("its result is empty.")
        target = Target(size, None if scale == float(np.float32(size / shape[axis])) else scale)
        if target != Target(shape[axis]):
            targets[axis - 1] = target
    if -1 in targets:
        raise ConvnetError(MIXES_SAMPLES)
    return targets


def _resized(views: Views, name: str, x: View, targets: dict[int, Target], **fields: Any) -> View:
    """Resizes one or two axes. They stay in the rows and columns where they are stored there."""
    stored, extents = Arrangement.of(x), (*x.shape, 1)  # The last axis stands for rows or columns that are absent.
    shape = [targets[axis].size if axis in targets else size for axis, size in enumerate(extents)]

    def arranged(pair: Sequence[int], sizes: Sequence[int]) -> Arrangement:
        return Arrangement(without(stored.parts, pair), *(whole(sizes, [axis]) for axis in pair))

    default = (1, 2) if x.rank == 4 and 0 not in targets else (*sorted(targets), len(x.shape))[:2]
    pairs = (pair for pair in [default, *itertools.permutations(range(len(extents)), 2)] if targets.keys() <= {*pair})
    pair = next((pair for pair in pairs if arranged(pair, extents) == stored), default)
    source, fields["size"] = arranged(pair, extents).layer(views, x), [shape[axis] for axis in pair]
    if any(target.scale for target in targets.values()):
        fields["scale"] = [targets.get(axis, Target(1)).scale or shape[axis] / extents[axis] for axis in pair]
    return arranged(pair, shape).result(
        views, name, shape[:-1], lambda own: views.draft.op(own, source, "resize", **fields)
    )


def _resize(views: Views, node: Node) -> View:
    """Converts a Resize or an Upsample. The filters are separable, so more than two axes take further ops."""
    x, is_old = data_of(node), node.opset < 11 or node.kind == "Upsample"
    targets, mode = _targets(node, x), _choice(node, "mode", "nearest", "mode")
    coordinates = _choice(
        node, "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel", "coordinates"
    )
    rounding = _choice(node, "nearest_mode", "floor" if is_old else "round_prefer_floor", "rounding")
    coefficient, excludes, antialias = (
        node.get("cubic_coeff_a", -0.75),
        node.get("exclude_outside", 0),
        node.get("antialias", 0),
    )
    node.ignore("extrapolation_value")
    if coordinates == "ALIGN_CORNERS" and any(target.scale for target in targets.values()):
        raise ConvnetError(
            "with align_corners, a scale that gives a fractional size means one thing to ONNX and another to ONNX "
            "Runtime; export the model with a size in place of the scale."
        )
    if coordinates == "TF_HALF_PIXEL_FOR_NN" and (mode != "NEAREST" or "CEIL" in rounding):
        raise ConvnetError("tf_half_pixel_for_nn is supported only for the nearest pixel, rounded down.")
    fields: dict[str, Any] = {"mode": mode, "coordinates": coordinates}
    if mode != "NEAREST":
        fields |= {"antialias": bool(antialias) or None, "exclude_outside": bool(excludes) or None}
        fields |= {"cubic_coefficient": coefficient} if mode == "CUBIC" else {}
    by_rounding: dict[str | None, list[int]] = {}
    for axis, target in sorted(targets.items(), reverse=True):
        # Before opset 11, ONNX Runtime rounds up along an axis that shrinks.
        own = "CEIL" if is_old and target.size < x.shape[axis] else rounding
        by_rounding.setdefault(own if mode == "NEAREST" else None, []).append(axis)
    steps = [(own, axes[start : start + 2]) for own, axes in by_rounding.items() for start in range(0, len(axes), 2)]
    for number, (own_rounding, axes) in enumerate(steps, 1):
        name = node.result if number == len(steps) else node.part("partial")
        x = _resized(views, name, x, {axis: targets[axis] for axis in axes}, rounding=own_rounding, **fields)
    return x


def _shuffle(views: Views, node: Node) -> View:
    """Converts a DepthToSpace or a SpaceToDepth. The mode CRD is PyTorch's pixel shuffle."""
    x, factor, is_inverse = data_of(node), node.get("blocksize", 0), node.kind == "SpaceToDepth"
    channels, height, width = x.shape
    if factor < 1 or (height % factor or width % factor if is_inverse else channels % factor**2):
        raise ConvnetError(f"blocksize={factor} does not fit an input of shape {x.shape}.")
    if node.get("mode", "DCR") == "CRD":
        fields = {"factor": factor, "inverse": is_inverse or None}
        return views.of(views.draft.op(node.result, views.layer(x), "pixel_shuffle", **fields))
    node.require("mode", "DCR")
    if is_inverse:
        y = views.transposed(x.reshaped([channels, height // factor, factor, width // factor, factor]), [2, 4, 0, 1, 3])
        return y.reshaped([channels * factor**2, height // factor, width // factor])
    y = views.transposed(x.reshaped([factor, factor, channels // factor**2, height, width]), [2, 3, 0, 4, 1])
    return y.reshaped([channels // factor**2, height * factor, width * factor])


RESAMPLING: dict[str, Callable[[Views, Node], View]] = {
    "DepthToSpace": _shuffle,
    "Resize": _resize,
    "SpaceToDepth": _shuffle,
    "Upsample": _resize,
}
