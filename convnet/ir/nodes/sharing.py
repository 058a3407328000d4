"""The gradients of parameters that several edges use."""

import functools
from collections.abc import Collection

from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call
from convnet.ir.parameters import Parameter, ParameterStore
from cudamat.ops.epilogue import Epilogue, pointwise
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer


class SharingStore(ParameterStore):
    """Gives each user of a `shared` parameter a gradient of its own. They are summed after the backward pass."""

    def __init__(self, store: ParameterStore, graph: Graph, shared: Collection[Parameter]) -> None:
        self._store, self._graph, self.device, self.is_fixed = store, graph, store.device, store.is_fixed
        self._parts: dict[Parameter, list[Buffer]] = {parameter: [] for parameter in shared}
        graph.after_backward_pass.append(self._add_up)

    def value(self, parameter: Parameter) -> Buffer:
        return self._store.value(parameter)

    def operand(self, parameter: Parameter) -> Buffer:
        return self._store.operand(parameter)

    def gradient(self, parameter: Parameter) -> Buffer:
        if parameter not in self._parts:
            return self._store.gradient(parameter)
        self._parts[parameter].append(self._graph.temporary(parameter.shape, FLOAT32))
        return self._parts[parameter][-1]

    def _add_up(self) -> None:
        for parameter, parts in self._parts.items():
            total = None
            for part in parts if parameter.learns else ():
                is_last = part is parts[-1]
                if not (total or is_last):
                    total = part
                    continue
                out = self._store.gradient(parameter) if is_last else self._graph.temporary(part.shape, FLOAT32)
                emit = functools.partial(pointwise, part, out, Epilogue(addend=total))
                total = self._graph.add(Call(parameter.owner_label, [part, total], [out], emit))
