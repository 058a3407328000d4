"""Imports an ONNX model. See docs/reference/onnx.md."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convnet.formats.draft import Draft, Imported
from convnet.formats.onnx.folding.constants import ConstantFolder
from convnet.formats.onnx.graph.file import Proto, read_model, read_tensor, text_of
from convnet.formats.onnx.graph.node import Node, in_order
from convnet.formats.onnx.graph.reader import BRANCHES, GraphReader
from convnet.formats.onnx.inputs import Input
from convnet.formats.onnx.metadata import describe_output, restore_pixel_softmax, stated_preprocessing
from convnet.formats.onnx.operators.table import OPERATORS, convert
from convnet.formats.onnx.outputs import Outputs
from convnet.formats.onnx.patterns.rewriting import rewrite_patterns
from convnet.formats.onnx.refusals import Refusals
from convnet.formats.onnx.tensors.batches import Batched, FixedBatchError, is_data
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt.schema import OUTPUT
from convnet.support.errors import ConvnetError, concerning

MAX_WEIGHTS = 2**31  # Layers may share a constant, so a small file can ask for any number of weights.


def read_onnx(path: Path, input_size: tuple[int, int] | None = None) -> Imported:
    """Returns the network and its weights. `input_size` is a height and a width that replace the file's."""
    model = read_model(path)
    with concerning(path):
        try:
            return _Conversion(model, path).run(input_size, None)
        except FixedBatchError as error:
            return _Conversion(model, path).run(input_size, error.size)


class _Conversion:
    """Converts a graph. It goes on after a node fails, to find the other reasons why the file cannot be run."""

    def __init__(self, model: Proto, path: Path) -> None:
        graph, self._folder, self._refusals = model.graph, ConstantFolder(), Refusals()
        self._metadata = {text_of(entry.key): text_of(entry.value) for entry in model.metadata_props}
        self._outputs = [text_of(output.name) for output in graph.output]
        initializers = {text_of(tensor.name): tensor for tensor in graph.initializer}
        inputs = {text_of(declared.name): declared for declared in graph.input}
        nodes = in_order(GraphReader(model, path).read(), [*initializers, *inputs], self._outputs)
        used = {*self._outputs, *(name for node in nodes for name in node.inputs)}
        self._inputs = [declared for name, declared in inputs.items() if name in used and name not in initializers]
        self._values: dict[str, Any] = {n: read_tensor(tensor, path) for n, tensor in initializers.items() if n in used}
        nodes = self._without_constants(nodes)
        rewrite_patterns(nodes, self._values, self._outputs)
        self._nodes = in_order(nodes, [*self._values, *inputs], self._outputs)
        self._draft = Draft(path.stem, reserved=used)
        self._guessed: set[str] = set()  # These tensors follow a node that failed, so their shapes may be wrong.

    def run(self, input_size: tuple[int, int] | None, batch: int | None) -> Imported:
        """Converts the nodes. `batch` replaces a dynamic batch size."""
        inputs, views = self._add_inputs(input_size, batch)
        for node in self._with_branches_taken(self._nodes):
            self._convert(views, node)
        outputs = Outputs(views, inputs)
        with _hinting_at(inputs):
            self._refusals.check()
            for name in dict.fromkeys(self._outputs):
                outputs.add(name, self._values.get(name))
        outputs.name_layers(self._nodes, self._values)
        last = outputs.layer(OUTPUT if OUTPUT in self._outputs else self._outputs[-1])
        config, shape = self._draft.configs[last], self._draft.shapes[last]
        has_masks = restore_pixel_softmax(self._metadata, config, self._draft.builder.model.edge)
        describe_output(self._metadata, config, shape.channels if has_masks else shape.size)
        if (count := sum(array.size for array in self._draft.arrays.values())) > MAX_WEIGHTS:
            raise ConvnetError(f"its layers have {count:,} weights, and only {MAX_WEIGHTS:,} are supported.")
        return outputs.finish(last)

    def _add_inputs(self, size: tuple[int, int] | None, batch: int | None) -> tuple[list[Input], Views]:
        if not self._inputs:
            raise ConvnetError("its outputs depend on no input.")
        inputs: list[Input] = []
        for index, declared in enumerate(self._inputs):
            try:
                with concerning(f"input '{text_of(declared.name)}'"):
                    inputs.append(Input(declared, self._nodes, None if index else size))
            except ConvnetError as error:
                self._refusals.add(str(error))
        if len(batches := {given.batch for given in inputs if given.batch}) > 1:
            raise ConvnetError(f"its inputs' first axes have the sizes {sorted(batches)}; each must be the batch.")
        views = Views(self._draft, batch or (inputs[0].batch if inputs else None))
        for given in inputs:
            stated = stated_preprocessing(self._metadata) if given is inputs[0] else None
            self._values[given.name] = given.add_to(views)
            if (preprocessing := given.preprocessing(stated)) is not None:
                self._draft.configs[given.layer].preprocessing.CopyFrom(preprocessing)
        return inputs, views

    def _without_constants(self, nodes: Sequence[Node]) -> list[Node]:
        """Evaluates the nodes that need neither data nor shapes, and returns the others."""
        readers = Counter([*self._outputs, *(name for node in nodes for name in node.inputs)])
        own, computed, others = set(nodes), set[str](), []
        for node in self._with_branches_taken(nodes):
            if not self._fold(node):
                others.append(node)
            elif node in own:
                computed.update(node.outputs)
                for name in node.inputs:
                    readers[name] -= 1
                    if not readers[name] and name in computed and name in self._values:
                        self._folder.release(self._values.pop(name))
            node.operands = []
        return others

    def _with_branches_taken(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Yields the nodes, but for an If whose condition is known by then, those of the branch that it takes."""
        for node in nodes:
            node.operands = [self._values.get(name, node) if name else None for name in node.inputs]
            condition = node.operands[0] if node.kind == "If" and node.operands else None
            if isinstance(condition, np.ndarray) and condition.size == 1:
                yield from self._with_branches_taken(node.attributes[BRANCHES[not condition]])
            else:
                yield node

    def _fold(self, node: Node) -> bool:
        """Evaluates the node if it needs no data, and returns whether it did. The node stands in for unknown inputs."""
        if not self._folder.can_fold(node):
            return False
        with node.converting():
            self._values.update(zip(node.outputs, self._folder.fold(node), strict=False))
        return True

    def _convert(self, views: Views, node: Node) -> None:
        """Converts a node, or notes why that fails. Its input then stands in for its results."""
        stand_in = next(filter(is_data, node.operands), None)
        is_missing = bool(self._refusals) and any(operand is node for operand in node.operands)
        is_guessed = not self._guessed.isdisjoint(node.inputs) or is_missing
        if is_guessed:
            self._guessed.update(filter(None, node.outputs))
        try:
            if self._fold(node):
                return
            if node.kind in OPERATORS:
                return self._apply(views, node)
            if stand_in or not (is_guessed and self._folder.knows(node)):
                self._refusals.add_operator(node)
        except ConvnetError as error:
            if node.refusal or not is_guessed:
                self._refusals.add(str(error), node)
        self._guessed.update(filter(None, node.outputs))
        self._values.update(dict.fromkeys(node.outputs, stand_in) if stand_in else {})

    def _apply(self, views: Views, node: Node) -> None:
        with node.converting():
            if missing := [name for name in node.inputs if name and name not in self._values]:
                raise ConvnetError(
                    f"it reads '{missing[0]}', but only the first output of that tensor's node is supported."
                )
            if not any(map(is_data, node.operands)):
                raise ConvnetError("it is supported only on data; export the model with its constants folded.")
            results = convert(views, node)
        for index, (name, value) in enumerate(zip(node.outputs, results, strict=False)):
            own = name if index else node.result
            if isinstance(value, Batched):
                value = replace(value, view=replace(value.view, name=own)).simplified()
            self._values[name] = replace(value, name=own) if isinstance(value, View) else value


@contextlib.contextmanager
def _hinting_at(inputs: Sequence[Input]) -> Iterator[None]:
    """Adds a hint to any error if an input was resized, because that is a likely cause."""
    try:
        yield
    except ConvnetError as error:
        sizes = [f"{given.shape[1]}x{given.shape[2]}" for given in inputs if given.is_resized]
        hint = f" The input is {sizes[0]}; try another --input-size." if sizes else ""
        raise ConvnetError(f"{error}{hint}") from None
