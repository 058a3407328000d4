"""Defines the graph of ops. It needs no device, and `print(graph)` shows a line for each op."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from convnet.ir.op import Op
from convnet.ir.parameters import Parameter
from convnet.ir.values import Value, ValueType, describe_size


@dataclass
class Graph:
    """Holds ops in an order in which they can run. Each value is the output of one op, or else an input."""

    ops: list[Op] = field(default_factory=list)

    def __str__(self) -> str:
        names, uses = dict[Value, str](), Counter[str]()

        def declared(value: Value) -> str:
            uses[value.name] += 1
            names[value] = f"%{value.name}" + f"#{uses[value.name]}" * (uses[value.name] > 1)
            return f"{names[value]}: {value.dtype.value}[{describe_size(value.shape, value.frames)}]"

        lines = [f"{declared(value)} = input" for value in self.inputs]
        for op in self.ops:
            operands = [names[x] for x in op.inputs] + [f"{p.name}{list(p.shape)}" for p in op.parameters.values()]
            lines.append(f"{', '.join(map(declared, op.outputs))} = {op.describe()} ({', '.join(operands)})")
        return "\n".join(lines)

    def add(self, op: Op, *inputs: Value, dtype: ValueType | None = None) -> Value:
        """Appends an op, gives it its outputs and parameters, and returns its first output.

        That output has the op's name and, by default, the type of the first input.
        """
        op.inputs = list(inputs)
        op.outputs = [Value(op.name, op.output_shape(), op.output_frames(), dtype or op.x.dtype), *op.other_outputs()]
        for parameter in op.declare_parameters():
            parameter.owner_name = op.name
            parameter.learns &= not (op.frozen or parameter.is_constant)
            op.parameters[parameter.role + parameter.suffix] = parameter
        self.ops.append(op)
        return op.y

    def copy(self) -> "Graph":
        """Returns a graph of the same ops, to which more can be added."""
        return Graph(list(self.ops))

    @property
    def inputs(self) -> list[Value]:
        producers = self.producers()
        return [value for value in self.reader_counts() if value not in producers]

    def parameter_uses(self) -> Counter[Parameter]:
        return Counter(parameter for op in self.ops for parameter in op.parameters.values())

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def reader_counts(self) -> Counter[Value]:
        return Counter(value for op in self.ops for value in op.inputs)

    def needed_for(self, results: Iterable[Value]) -> "Graph":
        """Returns the graph of the ops on which `results` depend."""
        needed, ops = set(results), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        return Graph(ops[::-1])
