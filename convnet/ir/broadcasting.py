"""Holds what the ops that broadcast or reduce have in common: their nodes, and their weights."""

from collections.abc import Sequence

from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.broadcast import Combine, Term, broadcast
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.runtime.memory import Buffer


def emit_terms(
    tape: Tape,
    term: Term,
    operands: Sequence[Buffer],
    out: Buffer,
    epilogue: Epilogue = PLAIN,
    combine: Combine = Combine.SUM,
) -> Buffer:
    """Adds a node that runs `broadcast`, and returns `out`."""
    return tape.emit(operands, out, lambda to, fused: broadcast(term, operands, to, fused, combine), epilogue)


def emit_weight_gradient(tape: Tape, weight: Parameter, term: Term, operands: Sequence[Buffer], factor: float) -> None:
    """Adds the node that writes the weight's gradient, if it learns: `factor` times the batch's mean of the terms."""
    if weight.learns:
        out, epilogue = tape.gradient_of(weight), Epilogue(scale=factor / tape.batch_size)
        tape.call(operands, [out], lambda: broadcast(term, operands, out, epilogue))


def shape_of_weight(field: str, sizes: Sequence[int], source: Shape) -> Shape:
    """Returns the shape that a field gives channels first, where 0 stands for the source's size."""
    if len(sizes) != 3 or min(sizes) < 0:
        raise ConvnetError(
            f"{field} is {list(sizes)}; give the channels, the height and the width, with 0 for the source's."
        )
    channels, height, width = (size or own for size, own in zip(sizes, source.channels_first, strict=True))
    return Shape(height, width, channels)


def elementwise_weight(shape: Shape, start: float, is_constant: bool) -> Parameter:
    """Returns a float32 weight that starts at `start`. It has no filters, so bounds on their norms do not apply."""
    draw = Draw(is_normal=False, spread=0, center=start)
    return Parameter("weight", (1, *shape), is_constant=is_constant, is_scale=True, is_float32=True, default_draw=draw)
