"""Imports an ONNX model. See docs/onnx.md."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convnet.formats.draft import Draft, Imported, plain_name
from convnet.formats.onnx.constants import FOLDS, ByBatch, ConstantFolder
from convnet.formats.onnx.file import Proto, opset_of, read_model, read_tensor, text_of
from convnet.formats.onnx.inputs import Input
from convnet.formats.onnx.layers import LAYERS
from convnet.formats.onnx.layouts import LAYOUTS
from convnet.formats.onnx.metadata import describe_output, stated_preprocessing
from convnet.formats.onnx.node import Node, in_order, read_node
from convnet.formats.onnx.patterns import Patterns
from convnet.formats.onnx.pointwise import POINTWISE
from convnet.formats.onnx.view import View
from convnet.formats.onnx.views import Views
from convnet.formats.pbtxt.schema import OUTPUT
from convnet.support.errors import ConvnetError, concerning

MAX_WEIGHTS = 2**31  # Layers may share a constant, so a small file can ask for any number of weights.
OPERATORS = LAYERS | LAYOUTS | POINTWISE


def read_onnx(path: Path, input_size: tuple[int, int] | None = None) -> Imported:
    """Returns the network and its weights. `input_size` is a height and a width that replace the file's."""
    model = read_model(path)
    with concerning(path):
        return _Conversion(model, path).run(input_size)


class _Conversion:
    def __init__(self, model: Proto, path: Path) -> None:
        graph, opset = model.graph, opset_of(model)
        self._path, self._folder = path, ConstantFolder()
        self._metadata = {text_of(entry.key): text_of(entry.value) for entry in model.metadata_props}
        self._outputs = [text_of(output.name) for output in graph.output]
        initializers = {text_of(tensor.name): tensor for tensor in graph.initializer}
        inputs = {text_of(declared.name): declared for declared in graph.input}
        nodes = in_order([read_node(n, opset, path) for n in graph.node], [*initializers, *inputs], self._outputs)
        used = {*self._outputs, *(name for node in nodes for name in node.inputs)}
        self._inputs = [declared for name, declared in inputs.items() if name in used and name not in initializers]
        self._values: dict[str, Any] = {n: read_tensor(tensor, path) for n, tensor in initializers.items() if n in used}
        nodes = [node for node in nodes if not self._fold(node)]
        Patterns(nodes, self._values, self._outputs).rewrite()
        self._nodes = in_order(nodes, [*self._values, *inputs], self._outputs)
        self._refuse_unsupported(inputs)
        self._draft = Draft(path.stem, reserved=used)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def run(self, input_size: tuple[int, int] | None) -> Imported:
        inputs: list[Input] = []
        for declared in self._inputs:
            with concerning(f"input '{text_of(declared.name)}'"):
                inputs.append(Input(declared, self._nodes, None if inputs else input_size))
        if not inputs:
            raise ConvnetError("its outputs depend on no input.")
        views = Views(self._draft, inputs[0].batch)
        for given in inputs:
            stated = stated_preprocessing(self._metadata) if given is inputs[0] else None
            view = self._values[given.name] = given.add_to(views)
            self._shapes[view.selection.layer] = given.shape
            if (preprocessing := given.preprocessing(stated)) is not None:
                self._draft.configs[view.selection.layer].preprocessing.CopyFrom(preprocessing)
        with _hinting_at(inputs[0]):
            for node in self._nodes:
                if not self._fold(node):
                    self._convert(views, node)
            layers = {name: self._output_layer(views, name) for name in dict.fromkeys(self._outputs)}
        last = layers.get(OUTPUT, layers[self._outputs[-1]])
        self._add_aliases(views)
        describe_output(self._metadata, self._draft.configs[last], self._draft.shapes[last].size)
        if (count := sum(array.size for array in self._draft.arrays.values())) > MAX_WEIGHTS:
            raise ConvnetError(f"its layers have {count:,} weights, and only {MAX_WEIGHTS:,} are supported.")
        return self._draft.finish(last, self._shapes)

    def _fold(self, node: Node) -> bool:
        """Evaluates the node if it needs no data, and returns whether it did. The node stands in for unknown inputs."""
        node.operands = [self._values.get(name, node) if name else None for name in node.inputs]
        if not self._folder.can_fold(node):
            return False
        with node.converting():
            self._values.update(zip(node.outputs, self._folder.fold(node), strict=False))
        return True

    def _refuse_unsupported(self, inputs: Mapping[str, Proto]) -> None:
        data, found = set(inputs) - self._values.keys(), dict[str, list[Node]]()
        for node in self._nodes:
            has_data = not data.isdisjoint(node.inputs[:1] if node.kind == "CastLike" else node.inputs)
            if node.kind not in OPERATORS and (has_data or node.kind not in FOLDS):
                found.setdefault(node.kind, []).append(node)
            if has_data and node.kind != "Shape":
                data.update(filter(None, node.outputs))
        if found:
            listed = [
                f"{kind} ({first.label}{f' and {len(others)} more' if others else ''})"
                for kind, (first, *others) in found.items()
            ]
            raise ConvnetError(
                f"{'these operators are' if listed[1:] else 'this operator is'} not supported: {', '.join(listed)}. "
                "Export the model without them, or cut it before them with onnx.utils.extract_model."
            )

    def _convert(self, views: Views, node: Node) -> None:
        with node.converting():
            for name, operand in zip(node.inputs, node.operands, strict=True):
                if name and name not in self._values:
                    raise ConvnetError(
                        f"it reads '{name}', but only the first output of that tensor's node is supported."
                    )
                if isinstance(operand, ByBatch) and node.kind != "Reshape":
                    raise ConvnetError(f"'{name}' depends on the batch size, which only a Reshape may use.")
            if not any(isinstance(operand, View) for operand in node.operands):
                raise ConvnetError("it is supported only on data; export the model with its constants folded.")
            results = OPERATORS[node.kind](views, node)
        for index, value in enumerate(results if isinstance(results, list) else [results]):
            name = node.outputs[index]
            self._values[name] = (
                replace(value, name=name if index else node.result) if isinstance(value, View) else value
            )

    def _output_layer(self, views: Views, name: str) -> str:
        """Returns the layer of a graph output. A layer has only one shape, so a reshaped tensor gets a new layer."""
        with concerning(f"output '{name}'"):
            if not isinstance(view := self._values.get(name), View):
                raise ConvnetError("it is a constant, a shape, a mask or indices; export the model without it.")
            layer = views.existing_layer(view) or (views.layer(view) if view.order else views.stored(view))
        has_default_shape = view.shape == self._draft.shapes[layer].result_shape
        if layer in self._shapes or not (has_default_shape or layer == plain_name(view.name)):
            layer = self._draft.layer("add", view.name, [layer])
        self._values[name], self._shapes[layer] = views.of(layer, view.shape), view.shape
        return layer

    def _add_aliases(self, views: Views) -> None:
        """Makes layers answer to the names of tensors and nodes. A tensor's name takes precedence."""
        names = [(name, name) for node in self._nodes for name in node.outputs]
        for alias, name in names + [(node.name, node.outputs[0]) for node in self._nodes]:
            view = self._values.get(name)
            if isinstance(view, View) and (layer := views.existing_layer(view)):
                self._draft.alias(layer, alias)


@contextlib.contextmanager
def _hinting_at(given: Input) -> Iterator[None]:
    """Adds a hint to any error if the input was resized, because that is the likely cause."""
    try:
        yield
    except ConvnetError as error:
        hint = f" The input is {given.shape[1]}x{given.shape[2]}; try another --input-size." if given.is_resized else ""
        raise ConvnetError(f"{error}{hint}") from None
