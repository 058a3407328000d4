"""The ONNX file: its inputs and outputs, what it says of photos and classes, and where its constants lie."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from convnet.formats.draft import Imported
from convnet.formats.onnx.exporting.layers import Layers
from convnet.formats.onnx.exporting.nodes import Nodes, Value
from convnet.formats.onnx.metadata import metadata_of
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import Inputs, OverwriteGuard

BATCH = "batch"
MAX_INSIDE = 2_000_000_000  # bytes of constants; a protobuf message cannot pass 2 GiB
PAGE = 4096  # smaller constants stay inside, where shape inference reads them; the others start at multiples of it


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
    """A model that lacks its constants, and those."""
    network, needed = opened.network, opened.network.behind(list(outputs.values()))
    feeders = {layer.name: network.data_owner(layer) for layer in needed if layer.is_input}
    inputs = list(dict.fromkeys(feeders.values()))
    nodes = Nodes([*network.layers, *outputs])
    layers = Layers(nodes, network, opened.weights)
    for name, owner in feeders.items():
        if owner.shape != network.layers[name].shape:
            raise ConvnetError(f"layer '{name}' takes a crop of '{owner.name}'; remove tied_data to make it an input.")
        layers.values[name] = Value(owner.name, is_flat=bool(owner.indices))
    for layer in needed:
        is_taken = layer.name in outputs or layer in inputs
        layers.add(layer, nodes.unique(layer.name) if is_taken else layer.name)
    results = []
    for name, layer in outputs.items():
        x, nodes.scope = layers.values[layer.name], name
        if len(shape := opened.result_shape(layer)) == 1:
            y = nodes.flat(x)
        else:
            y = x if shape == layer.shape.channels_first and not x.is_flat else nodes.reshape(x, *shape)
        name = nodes.unique(name) if any(name == layer.name for layer in inputs) else name
        results.append(_declare(nodes.named(y, name, is_new=y != x).name, shape))
    declared = [
        _declare(layer.name, layer.row.of_result if layer.indices else layer.shape.channels_first) for layer in inputs
    ]
    opsets = [helper.make_opsetid("", nodes.opset)]
    model = helper.make_model(
        helper.make_graph(nodes.nodes, network.model.name or "network", declared, results),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="convnet",
    )
    helper.set_model_props(model, metadata_of(inputs[0], list(outputs.values())[-1]))
    return model, nodes.constants


def _declare(name: str, shape: Sequence[int]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape])


def _write_beside(file: BinaryIO, location: str, name: str, array: np.ndarray) -> Any:
    file.write(bytes(-file.tell() % PAGE))
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).data)
    return tensor
