"""One direction of one stack of a recurrent edge, as nodes."""

import functools
from typing import NamedTuple

from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call, ImageOp
from convnet.ir.parameters import Parameter, ParameterStore
from cudamat.ops import conv, recurrent
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.ops.recurrent import Cell, States, Sweep, Trace
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


class Share(NamedTuple):
    """What the input, or the state, is multiplied by and added to for the gates."""

    weight: Parameter
    bias: Parameter | None


def add_sweep(
    graph: Graph,
    store: ParameterStore,
    label: str,
    sweep: Sweep,
    shares: tuple[Share, Share],
    x: Buffer,
    initial: States,
    scale: float,
) -> tuple[Buffer, States]:
    """`shares` are the input's and the state's. `scale` is for their gradients. Returns y and the final states."""
    (of_input, of_state), frames, tf32 = shares, x.shape[0], graph.precision.tf32
    (gates, _, _, hidden), whole_frame = of_state.weight.shape, Window((x.shape[1], x.shape[2]))
    input_weights, state_weights = (store.operand(share.weight) for share in shares)
    input_bias, state_bias = (store.value(share.bias) if share.bias else None for share in shares)

    def new_states() -> States:
        return States(
            *(graph.temporary((frames // sweep.steps, 1, 1, hidden)) for _ in range(1 + (sweep.cell is Cell.LSTM)))
        )

    projected, y, final = graph.temporary((frames, 1, 1, gates)), graph.temporary((frames, 1, 1, hidden)), new_states()
    trace, biased = Trace.like(y, sweep.cell, graph.training), Epilogue(bias=input_bias)
    project = functools.partial(conv.forward, x, input_weights, projected, whole_frame, biased, tf32, store.is_fixed)
    graph.add(Call(label, [x], [projected], project))
    run = functools.partial(recurrent.forward, sweep, projected, state_weights, state_bias, initial, y, final, trace)
    graph.add(Call(label, [projected, sweep.lengths, *initial], [y, *final, *trace], run))

    def learn(share: Share, source: Buffer, gradient: Buffer) -> None:
        dw, window, scaled = (
            store.gradient(share.weight),
            Window((source.shape[1], source.shape[2])),
            Epilogue(scale=scale),
        )
        graph.add(
            Call(
                label,
                [source, gradient],
                [dw],
                lambda: conv.weight_gradient(source, gradient, dw, window, scaled, tf32),
            )
        )
        if share.bias:
            db = store.gradient(share.bias)
            graph.add(Call(label, [gradient], [db], lambda: conv.bias_gradient(gradient, db, scaled)))

    def backward(dy: Buffer | None, *of_final: Buffer | None) -> None:
        of_projected, of_initial = graph.temporary(projected.shape), new_states()
        of_recurrent = graph.temporary(projected.shape) if sweep.cell is Cell.GRU else of_projected
        operands = trace, state_weights, dy, States(*of_final), of_projected, of_recurrent, of_initial
        written = [of_projected, of_recurrent, *of_initial]
        graph.add(
            Call(label, [dy, *of_final, *trace, sweep.lengths], written, lambda: recurrent.backward(sweep, *operands))
        )

        def emit(to: Buffer, ending: Epilogue) -> list[Launch]:
            return conv.input_gradient(of_projected, input_weights, to, whole_frame, ending, tf32)

        graph.add_gradient(label, x, graph.add(ImageOp(label, [of_projected], graph.temporary(x.shape), emit)))
        learn(of_input, x, of_projected)
        learn(of_state, trace.previous, of_recurrent)
        for state, gradient in zip(initial, of_initial, strict=True):
            if state and gradient:
                graph.add_gradient(label, state, gradient)

    graph.on_gradients([y, *filter(None, final)], backward)
    return y, final
