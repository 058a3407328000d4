"""Turns an ONNX graph's inputs into input layers, and finds their size, layout and preprocessing."""

from collections.abc import Sequence

from convnet.formats.onnx.file import FLOATS, INTEGERS, Proto, text_of, type_name
from convnet.formats.onnx.moves import check_size
from convnet.formats.onnx.node import Node
from convnet.formats.onnx.pointwise import POINTWISE
from convnet.formats.onnx.view import View, image_shape
from convnet.formats.onnx.views import Views
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.preprocessing import rescale
from convnet.support.errors import ConvnetError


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
        self.batch = batch or None
        self.is_channels_last = len(shape) == 3 and _is_transposed_first(self.name, nodes)
        if self.is_channels_last:
            shape = [shape[2], *shape[:2]]
        self._declared_size = (shape[1], shape[2]) if len(shape) == 3 else (0, 0)
        self._takes_bytes = kind == "UINT8"
        if size and len(shape) != 3:
            raise ConvnetError(f"it has {len(shape) + 1} dimensions and is no image; leave --input-size out.")
        self.shape = (shape[0], *size) if size else tuple(shape)
        self.is_resized = self.shape != tuple(shape)
        if len(shape) == 3 and shape[0] and min(self.shape) < 1:
            raise ConvnetError("its height and width are dynamic; choose them with --input-size, such as 224.")
        if 0 in self.shape:
            raise ConvnetError("only its batch, height and width may be dynamic; export the model with the rest fixed.")
        check_size(self.shape, 4)

    def add_to(self, views: Views) -> View:
        view = views.of(views.draft.input(self.name, image_shape(self.shape)), self.shape)
        return views.transposed(view, [1, 2, 0]) if self.is_channels_last else view

    def preprocessing(self, stated: schema.Preprocessing | None) -> schema.Preprocessing | None:
        """Returns the preprocessing that the metadata `stated`, at this input's size. It never guesses one."""
        if stated is not None:
            if self.is_resized and min(self._declared_size) > 0:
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


def _is_transposed_first(name: str, nodes: Sequence[Node]) -> bool:
    """Returns whether a Transpose to NCHW comes before anything that has a window or weights."""
    through = [*POINTWISE, "Cast", "Concat", "Gather", "Identity", "Pad", "Slice", "Split"]
    ends = [node for node in _readers(name, nodes, through) if node.kind not in (*through, "Shape")]
    return bool(ends) and all(node.kind == "Transpose" and node.get("perm", []) == [0, 3, 1, 2] for node in ends)
