"""Turns an ONNX graph's inputs into input layers, and finds their size, layout and preprocessing."""

from collections.abc import Sequence

from convnet.formats.onnx.graph.file import FLOATS, INTEGERS, Proto, check_size, text_of, type_name
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.activations import POINTWISE
from convnet.formats.onnx.operators.batch_axis import CHANNELWISE, STACKABLE
from convnet.formats.onnx.tensors.view import View, image_shape
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.preprocessing import rescale
from convnet.support.errors import ConvnetError

MIN_IMAGE_SIDE = 8
CHANNELS_FIRST = {*CHANNELWISE, *STACKABLE, "Conv"} - {"Resize", "Upsample"}


class Input:
    """Describes one input of the graph. `shape` is that of one sample, channels first."""

    def __init__(self, declared: Proto, nodes: Sequence[Node], size: tuple[int, int] | None) -> None:
        self.name, tensor = text_of(declared.name), declared.type.tensor_type
        kind, kinds = type_name(tensor.elem_type), {node.kind for node in _readers(self.name, nodes, ["Transpose"])}
        if kind not in FLOATS and (kind not in INTEGERS or kinds - {"Cast", "Transpose", "Shape"}):
            raise ConvnetError(f"its type is {kind}; only floats, and integers that are cast to floats, are supported.")
        if not tensor.shape.dim:
            raise ConvnetError("it declares no dimensions; export the model with a shape such as (batch, 3, 224, 224).")
        batch, *shape = (max(dimension.dim_value, 0) for dimension in tensor.shape.dim)
        self.batch, self.layer = batch or None, ""
        self.is_channels_last = len(shape) == 3 and _is_channels_last(self.name, shape, nodes)
        if self.is_channels_last:
            shape = [shape[2], *shape[:2]]
        self._declared_size = (shape[1], shape[2]) if len(shape) == 3 else (0, 0)
        self._takes_bytes = kind == "UINT8"
        if size and len(shape) != 3:
            raise ConvnetError(f"it has {len(shape) + 1} dimensions and is no image; leave --input-size out.")
        self.shape = (shape[0], *size) if size else tuple(shape)
        self.is_resized = self.shape != tuple(shape)
        self.overrides_size = self.is_resized and min(self._declared_size) > 0
        if len(shape) == 3 and shape[0] and min(self.shape) < 1:
            raise ConvnetError(_dynamic_size(*self._declared_size))
        if 0 in self.shape:
            raise ConvnetError("only its batch, height and width may be dynamic; export the model with the rest fixed.")
        check_size(self.shape, 4)

    def add_to(self, views: Views) -> View:
        self.layer = views.draft.input(self.name, image_shape(self.shape))
        view = views.of(self.layer, self.shape)
        return views.transposed(view, [1, 2, 0]) if self.is_channels_last else view

    def preprocessing(self, stated: schema.Preprocessing | None) -> schema.Preprocessing | None:
        """Returns the preprocessing that the metadata `stated`, at this input's size. It never guesses one."""
        if stated is not None:
            if self.overrides_size:
                rescale(stated, self._declared_size, (self.shape[1], self.shape[2]))
            return stated
        if len(self.shape) != 3:
            return None
        if self._takes_bytes:
            return schema.Preprocessing(mean=[0], std=[1 / 255])
        return schema.Preprocessing(unknown_scale="its ONNX file does not state it")


def _readers(name: str, nodes: Sequence[Node], through: Sequence[str]) -> list[Node]:
    """Returns the nodes that read a tensor, directly or `through` nodes of some kinds."""
    names, readers = {name}, []
    for node in nodes:
        if not names.isdisjoint(node.inputs):
            readers.append(node)
            names.update(node.outputs if node.kind in through else ())
    return readers


def _is_channels_last(name: str, shape: Sequence[int], nodes: Sequence[Node]) -> bool:
    """Returns whether an input of three axes is NHWC. A dynamic size is 0.

    It is if a Transpose to NCHW comes before anything that has a window or weights, or if only its last axis can hold
    an image's colors and no window slides over the others. In a cube the order cannot be told from an array's shape.
    """
    if len(set(shape)) == 1:
        return False
    through = [*POINTWISE, "Cast", "Concat", "Gather", "Identity", "Pad", "Slice", "Split"]
    ends = [node for node in _readers(name, nodes, through) if node.kind not in (*through, "Shape")]
    if ends and all(node.kind == "Transpose" and node.get("perm", []) == [0, 3, 1, 2] for node in ends):
        return True
    has_colors_last = shape[2] in (1, 3) and all(size >= MIN_IMAGE_SIDE or not size for size in shape[:2])
    return has_colors_last and not any(node.kind in CHANNELS_FIRST for node in ends)


def _dynamic_size(height: int, width: int) -> str:
    sides = "height and width are" if not (height or width) else "width is" if height else "height is"
    pair = height or 224, width or 224
    return f"its {sides} dynamic; choose the size, as with --input-size {pair[0]}x{pair[1]} or input_size={pair}."
