"""Reads an ONNX graph as a flat list of nodes. Calls of the model's own functions are replaced by their bodies."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from convnet.formats.onnx.graph.file import AGAIN, DEFAULT_DOMAINS, Proto, opset_of, read_tensor, text_of
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.graph.schema import AttributeProto
from convnet.support.errors import ConvnetError, concerning

MAX_NODES = 200_000  # Functions that call each other can expand a small file without bound.
MAX_DEPTH = 50
BRANCHES = ("then_branch", "else_branch")


@dataclass(frozen=True)
class _Scope:
    """Says what names mean in a function or a branch. A tensor that is not among the `names` gets the `prefix`."""

    opset: int
    prefix: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0

    def tensor(self, name: str | bytes) -> str:
        name = text_of(name)
        return name and self.names.get(name, self.prefix + name)


class GraphReader:
    """Reads nodes. An If gets each branch as a list of nodes, and the tensors that those read as further inputs."""

    def __init__(self, model: Proto, path: Path) -> None:
        self._model, self._path, self._count = model, path, 0
        self._functions = {(own.domain, own.name, getattr(own, "overload", "")): own for own in model.functions}

    def read(self) -> list[Node]:
        return list(self._nodes(self._model.graph.node, _Scope(opset_of(self._model))))

    def _nodes(self, protos: Iterable[Proto], scope: _Scope) -> Iterator[Node]:
        for proto in protos:
            self._count += bool(scope.depth)
            if self._count > MAX_NODES or scope.depth > MAX_DEPTH:
                raise ConvnetError(f"its functions or branches are nested too deeply, or call themselves; {AGAIN}.")
            domain = "" if proto.domain in DEFAULT_DOMAINS else f"{text_of(proto.domain)}."
            inputs, outputs = ([scope.tensor(name) for name in names] for names in (proto.input, proto.output or [""]))
            name = text_of(proto.name) and scope.prefix + text_of(proto.name)
            node = Node(domain + text_of(proto.op_type), name, inputs, outputs, scope.opset, {})
            if proto.attribute:
                with concerning(node.label):
                    node.attributes = self._attributes(proto.attribute, scope)
            if function := self._functions.get((proto.domain, proto.op_type, getattr(proto, "overload", ""))):
                yield from self._called(function, node, scope)
            else:
                yield self._with_branches(node, scope) if node.kind == "If" else node

    def _attributes(self, protos: Iterable[Proto], scope: _Scope) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if not proto.ref_attr_name:
                attributes[text_of(proto.name)] = _value(proto, self._path)
            elif (name := text_of(proto.ref_attr_name)) in scope.attributes:
                attributes[text_of(proto.name)] = scope.attributes[name]
        return attributes

    def _called(self, function: Proto, call: Node, scope: _Scope) -> Iterator[Node]:
        names = dict(zip(map(text_of, function.input), [*call.inputs, *[""] * len(function.input)], strict=False))
        passed_on = []
        for own, name in zip(map(text_of, function.output), call.outputs, strict=False):
            if name and names.setdefault(own, name) != name:
                passed_on.append(Node("Identity", "", [names[own]], [name], scope.opset, {}))
        attributes = self._attributes(function.attribute_proto, scope) | call.attributes
        inner = _Scope(opset_of(function) or scope.opset, f"{call.outputs[0]}/", names, attributes, scope.depth + 1)
        yield from self._nodes(function.node, inner)
        yield from passed_on

    def _with_branches(self, node: Node, scope: _Scope) -> Node:
        for role in BRANCHES:
            if (graph := getattr(node.attributes.get(role), "g", None)) is None:
                raise ConvnetError(f"{node.label} (If) lacks its {role}; {AGAIN}.")
            made = [*(own.name for own in graph.initializer), *(name for own in graph.node for name in own.output)]
            names = {name: f"{node.outputs[0]}/{role}/{name}" for name in map(text_of, made)}
            inner = replace(scope, names={**scope.names, **names}, depth=scope.depth + 1)
            nodes = [
                Node("Constant", "", [], [inner.tensor(own.name)], scope.opset, {"value": read_tensor(own, self._path)})
                for own in graph.initializer
            ]
            nodes += self._nodes(graph.node, inner)
            for own, name in zip(graph.output, node.outputs, strict=False):
                nodes.append(Node("Identity", "", [inner.tensor(own.name)], [name], scope.opset, {}))
            local = {"", *node.inputs, *(name for own in nodes for name in own.outputs)}
            node.inputs += dict.fromkeys(name for own in nodes for name in own.inputs if name not in local)
            node.attributes[role] = nodes
        return node


def _value(attribute: Proto, model_path: Path) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return list(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return list(attribute.floats)
        case AttributeProto.STRING:
            return text_of(attribute.s)
        case AttributeProto.STRINGS:
            return [*map(text_of, attribute.strings)]
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t, model_path)
    return attribute
