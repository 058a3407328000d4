"""Defines the RNN, the GRU and the LSTM, by PyTorch's equations and with its names for their parameters."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import ABSENT, BOOL, INT32, OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.ops.activation import activate
from convnet.ir.ops.concat import concatenate, take_channels
from convnet.ir.ops.identity import cast
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape, Value
from cudamat.ops import conv, recurrent
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.images import Window
from cudamat.ops.recurrent import Cell, Recurrence, SavedStates, States
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

STATES = ("state", "cell")
ONNX_GATE_ORDERS = {Cell.GRU: [1, 0, 2], Cell.LSTM: [0, 3, 1, 2]}  # ONNX has z, r, n; and i, o, f, g.
SWAP = (1, 0, 2)


@dataclass(eq=False, kw_only=True)
class Recurrent(Op):
    """Outputs the last stack's state at each frame, then the final state and, for an LSTM, the final cell.

    Initial and final states have `hidden` channels for each direction of each stack in turn.
    """

    cell: Cell
    hidden: int
    stacks: int = 1
    directions: int = 1
    has_bias: bool = True
    dropout: float = 0.0  # It applies between stacks.
    other_inputs: Sequence[str] = ()  # It names the inputs after the first: "state", "cell" or "lengths".

    @property
    def states(self) -> Sequence[str]:
        return STATES[: 1 + (self.cell is Cell.LSTM)]

    @property
    def state_channels(self) -> int:
        return self.stacks * self.directions * self.hidden

    @property
    def flops(self) -> int:
        return 2 * self.x.frames * sum(p.size for p in self.parameters.values() if p.role == "weight")

    @property
    def saved_values(self) -> int:
        return (4 + 2 * self.cell.gates) * self.x.frames * self.state_channels

    def describe(self) -> str:
        kind = ("" if self.cell.gates > 1 else "rnn ") + self.cell.name.lower()
        return kind + f" x{self.stacks}" * (self.stacks > 1) + " both ways" * (self.directions > 1)

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 1, size) for size in self.x.shape[:2]]

    def output_shape(self) -> Shape:
        return Shape(1, 1, self.directions * self.hidden)

    def other_outputs(self) -> list[Value]:
        return [Value(f"{self.name}/{state}", Shape(1, 1, self.state_channels)) for state in self.states]

    def declare_parameters(self) -> list[Parameter]:
        gates, draw = self.cell.gates * self.hidden, Draw(is_normal=False, spread=1 / math.sqrt(self.hidden))
        parameters = []
        for stack in range(self.stacks):
            for suffix in self._suffixes(stack):
                for side, source in (("_ih", self.y.shape if stack else self.x.shape), ("_hh", (1, 1, self.hidden))):
                    new = functools.partial(Parameter, suffix=side + suffix, default_draw=draw)
                    parameters.append(new("weight", (gates, *source), taps=math.prod(source[:2])))
                    parameters += [new("bias", (1, 1, 1, gates))] * self.has_bias
        return parameters

    def _suffixes(self, stack: int) -> Sequence[str]:
        return (f"_l{stack}", f"_l{stack}_reverse")[: self.directions]

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        def joined(parts: Sequence[Buffer]) -> Buffer:
            return concatenate(tape, parts, range(0, len(parts) * self.hidden, self.hidden), len(parts) * self.hidden)

        x, given, finals = inputs[0], dict(zip(self.other_inputs, inputs[1:], strict=True)), list[States]()
        for stack in range(self.stacks):
            if stack and tape.training and self.dropout:
                x = activate(tape, x, Activation.LINEAR, 0, tape.dropout(self.dropout, self.name, stack))
            parts: list[Buffer] = []
            for suffix in self._suffixes(stack):
                channels = range(len(finals) * self.hidden, (len(finals) + 1) * self.hidden)
                initial = States(*(take_channels(tape, given[s], channels) if s in given else None for s in STATES))
                recurrence = Recurrence(self.cell, self.x.frames, bool(parts), given.get("lengths"))
                y, final = self._lower_direction(tape, recurrence, suffix, x, initial)
                parts.append(y)
                finals.append(final)
            x = joined(parts) if parts[1:] else parts[0]
        states = [joined(parts) for parts in zip(*finals, strict=True) if parts[0]]
        return [cast(tape, x, tape.dtype_of(self.y)), *states]

    def _lower_direction(
        self, tape: Tape, recurrence: Recurrence, suffix: str, x: Buffer, initial: States
    ) -> tuple[Buffer, States]:
        """Lowers one direction of one stack: a matmul for all steps' inputs, and then one launch for all steps."""
        sides, store, tf32 = (f"_ih{suffix}", f"_hh{suffix}"), tape.store, tape.precision.tf32
        input_weights, state_weights = (store.operand(self.parameters[f"weight{side}"]) for side in sides)
        input_bias, state_bias = (store.value(self.parameters[f"bias{s}"]) if self.has_bias else None for s in sides)
        frame, mean = Window((x.shape[1], x.shape[2])), Epilogue(scale=self.gradient_scale / tape.batch_size)

        def new_states() -> States:
            return States(*(tape.temporary((tape.batch_size, 1, 1, self.hidden)) for _ in self.states))

        gates, y = (tape.temporary((x.shape[0], 1, 1, count * self.hidden)) for count in (self.cell.gates, 1))
        final, trace, biased = new_states(), SavedStates.like(y, self.cell, tape.training), Epilogue(bias=input_bias)
        tape.call([x], [gates], lambda: conv.forward(x, input_weights, gates, frame, biased, tf32, store.is_fixed))
        run = functools.partial(
            recurrent.forward, recurrence, gates, state_weights, state_bias, initial, y, final, trace
        )
        tape.call([gates, recurrence.lengths, *initial], [y, *final, *trace], run)

        def add_parameter_gradients(side: str, source: Buffer, dy: Buffer) -> None:
            dw, window = tape.gradient_of(self.parameters[f"weight{side}"]), Window((source.shape[1], source.shape[2]))
            tape.call([source, dy], [dw], lambda: conv.weight_gradient(source, dy, dw, window, mean, tf32))
            if self.has_bias:
                db = tape.gradient_of(self.parameters[f"bias{side}"])
                tape.call([dy], [db], lambda: conv.bias_gradient(dy, db, mean))

        def backward(dy: Buffer | None, *d_final: Buffer | None) -> None:
            d_gates, d_initial = tape.temporary(gates.shape), new_states()
            d_state_gates = tape.temporary(gates.shape) if self.cell is Cell.GRU else d_gates
            operands = trace, state_weights, dy, States(*d_final), d_gates, d_state_gates, d_initial
            written = [d_gates, d_state_gates, *d_initial]
            tape.call(
                [dy, *d_final, *trace, recurrence.lengths], written, lambda: recurrent.backward(recurrence, *operands)
            )

            def input_gradient(out: Buffer, epilogue: Epilogue) -> list[Launch]:
                return conv.input_gradient(d_gates, input_weights, out, frame, epilogue, tf32)

            tape.add_gradient(x, tape.emit([d_gates], tape.temporary(x.shape), input_gradient))
            add_parameter_gradients(sides[0], x, d_gates)
            add_parameter_gradients(sides[1], trace.previous, d_state_gates)
            for state, gradient in zip(initial, d_initial, strict=True):
                if state and gradient:
                    tape.add_gradient(state, gradient)

        tape.on_gradients([y, *filter(None, final)], backward)
        return y, final

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Exports an ONNX RNN, GRU or LSTM node for each stack."""
        given, directions = dict(zip(self.other_inputs, inputs[1:], strict=True)), self.directions
        attributes: dict[str, object] = {"direction": "bidirectional" if directions > 1 else "forward"}
        attributes |= {"linear_before_reset": 1} if self.cell is Cell.GRU else {}
        attributes |= {"activations": ["Relu"] * directions} if self.cell is Cell.RELU else {}

        def matrices(kind: str, stack: int) -> np.ndarray:
            values = np.stack([onnx.array(self.parameters[kind + suffix]) for suffix in self._suffixes(stack)])
            by_gate = values.reshape(directions, self.cell.gates, self.hidden, -1)
            return by_gate[:, ONNX_GATE_ORDERS.get(self.cell, [0])].reshape(directions, -1, by_gate.shape[-1])

        lengths = onnx.add("Cast", onnx.reshape(given.pop("lengths")), to=INT32) if "lengths" in given else ABSENT
        shape = self.stacks * directions, self.hidden
        initial = {state: onnx.add("Transpose", onnx.reshape(x, *shape), perm=SWAP) for state, x in given.items()}
        finals: dict[str, list[Tensor]] = {state: [] for state in self.states}
        x = onnx.add("Transpose", onnx.reshape(inputs[0], self.x.frames, self.x.shape.size), perm=SWAP)
        for stack in range(self.stacks):
            weights = [
                onnx.shared(self.parameters[f"{w}_l{stack}"], matrices(w, stack)) for w in ("weight_ih", "weight_hh")
            ]
            biases = [matrices(kind, stack)[..., 0] for kind in ("bias_ih", "bias_hh") if self.has_bias]
            bounds = np.array([[stack], [stack + 1]]) * directions
            starts = [onnx.add("Slice", initial[state], *bounds) if state in initial else ABSENT for state in finals]
            operator = self.cell.name if self.cell.gates > 1 else "RNN"
            operands = *weights, np.hstack(biases) if biases else ABSENT, lengths, *starts
            y = onnx.add(operator, x, *operands, hidden_size=self.hidden, **attributes)
            for parts, start, end in zip(finals.values(), starts, [onnx.next_output() for _ in finals], strict=True):
                if ABSENT not in (start, lengths):  # ONNX Runtime ends a sequence of length 0 in zeros.
                    end = onnx.add("Where", onnx.add("Cast", onnx.reshape(lengths, 1), to=BOOL), end, start)
                parts.append(end)
            x = onnx.add("Reshape", onnx.add("Transpose", y, perm=(0, 2, 1, 3)), np.array([0, 0, -1]))
        results = [x, *(onnx.add("Concat", *parts, axis=0) for parts in finals.values())]
        return [
            onnx.reshape(onnx.add("Transpose", result, perm=SWAP), *value.shape.channels_first)
            for result, value in zip(results, self.outputs, strict=True)
        ]
