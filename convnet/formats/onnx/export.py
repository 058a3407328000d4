"""Writes an ONNX file: its graph, its metadata on preprocessing and classes, and any side file of constants."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from convnet.formats.draft import Imported
from convnet.formats.onnx.metadata import metadata_of
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.values import Value
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import Inputs, OverwriteGuard

BATCH = "batch"
MAX_INSIDE = 2_000_000_000  # It counts bytes of constants. A protobuf message cannot exceed 2 GiB.
PAGE = 4096  # Smaller constants stay inside, where shape inference reads them. The others start at its multiples.


def write_onnx(
    path: Path, opened: Imported, outputs: Mapping[str, Layer], overwrite: bool = False, inputs: Inputs = ()
) -> list[Path]:
    """Writes the model, and returns its files. `outputs` are by their names in the file."""
    model, constants = _build(opened, outputs)
    has_side_file = sum(array.nbytes for array in constants.values()) > MAX_INSIDE
    paths = [path, path.with_name(f"{path.name}.data")] if has_side_file else [path]
    guard = OverwriteGuard("export", paths, overwrite, inputs)
    if has_side_file and not overwrite and _may_be_anothers(paths[1], path):
        raise guard.refusal(f"{paths[1]} may hold another model's weights")
    with guard.replacing() as files:
        for name, array in constants.items():
            if has_side_file and array.nbytes >= PAGE:
                model.graph.initializer.append(_write_beside(files[1], paths[1].name, name, array))
            else:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        files[0].write(model.SerializeToString())
    return paths


def _may_be_anothers(side_file: Path, model: Path) -> bool:
    """Returns whether a side file exists that `model` does not name. A renamed model may still need that file."""
    return side_file.exists() and not (model.exists() and side_file.name.encode(errors="replace") in model.read_bytes())


def _build(opened: Imported, outputs: Mapping[str, Layer]) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns the model without its constants, and the constants."""
    network, layers = opened.network, list(outputs.values())
    feeders = {layer: network.data_owner(layer) for layer in network.inputs_behind(layers)}
    inputs = list(dict.fromkeys(feeders.values()))
    onnx, tensors = OnnxWriter(opened.weights, [*network.layers, *outputs]), dict[Value, Tensor]()
    for layer, owner in feeders.items():
        if owner.shape != layer.shape:
            raise ConvnetError(f"{layer.label} takes a crop of '{owner.name}'; remove tied_data to make it an input.")
        tensors[layer.data] = Tensor(owner.name, is_flat=bool(owner.indices))
    _export_ops(onnx, network, layers, tensors, {*outputs, *(layer.name for layer in inputs)})
    results = []
    for name, layer in outputs.items():
        x, onnx.scope = tensors[layer.value], name
        if len(shape := opened.result_shape(layer)) == 1:
            y = onnx.flat(x)
        else:
            y = x if shape == layer.shape.channels_first and not x.is_flat else onnx.reshape(x, *shape)
        declared_shape: list[int | str | None] = [BATCH, *shape]
        if place := opened.batch_places.get(layer.name):
            y, declared_shape = _with_batch_at(onnx, y, shape or (1,), *place)
        name = onnx.unique(name) if any(name == layer.name for layer in inputs) else name
        results.append(_declare(onnx.named(y, name, is_new=y != x).name, declared_shape))
    declared = [
        _declare(layer.name, [BATCH, *(layer.row.result_shape if layer.indices else layer.shape.channels_first)])
        for layer in inputs
    ]
    onnx.finish()
    opsets = [helper.make_opsetid("", onnx.opset)]
    operators = [helper.make_node(n.operator, n.inputs, n.outputs, n.name, **n.attributes) for n in onnx.nodes]
    model = helper.make_model(
        helper.make_graph(operators, network.model.name or "network", declared, results),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="convnet",
    )
    helper.set_model_props(model, metadata_of(inputs[0], list(outputs.values())[-1]))
    return model, onnx.constants


def _export_ops(
    onnx: OnnxWriter, network: Network, wanted: Sequence[Layer], tensors: dict[Value, Tensor], taken: set[str]
) -> None:
    """Adds each op's outputs to `tensors`. A layer's result gets the layer's name, unless that is `taken`."""
    names = {layer.value: layer.name for layer in network.layers.values()}
    known = {tensor.name for tensor in tensors.values()}
    for op in network.graph.needed_for(layer.value for layer in wanted).ops:
        onnx.scope = op.name
        tensors.update(zip(op.outputs, op.export(onnx, [tensors[x] for x in op.inputs]), strict=True))
        if name := names.get(op.y):
            is_new = bool(onnx.nodes) and onnx.nodes[-1].outputs[0] == tensors[op.y].name not in known
            tensors[op.y] = onnx.named(tensors[op.y], onnx.unique(name) if name in taken else name, is_new)
        known.update(tensors[y].name for y in op.outputs)


def _with_batch_at(
    onnx: OnnxWriter, x: Tensor, shape: Sequence[int], axis: int, outer: int
) -> tuple[Tensor, list[int | str | None]]:
    """Moves the batch back to where an imported model's output had it, and returns that output's shape too."""
    before, after = shape[:axis], shape[axis + 1 :]
    x = onnx.add(
        "Transpose", onnx.reshape(x, math.prod(before) * outer, math.prod(shape[axis:]) // outer), perm=[1, 0, 2]
    )
    return onnx.add("Reshape", x, np.array([*before, -1, *after])), [*before, None, *after]


def _declare(name: str, shape: Sequence[int | str | None]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _write_beside(file: BinaryIO, location: str, name: str, array: np.ndarray) -> Any:
    file.write(bytes(-file.tell() % PAGE))
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).data)
    return tensor
