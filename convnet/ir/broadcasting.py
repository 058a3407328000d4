"""Holds what the ops that broadcast or reduce have in common: their nodes, and their weights."""

from collections.abc import Sequence

from convnet.ir.nodes import PixelSum, Pointwise
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.broadcast import Combine, Term, broadcast
from cudamat.ops.epilogue import PLAIN, Epilogue, multiplier_shapes
from cudamat.runtime.memory import Buffer


def emit_terms(
    tape: Tape,
    term: Term,
    operands: Sequence[Buffer],
    out: Buffer,
    epilogue: Epilogue = PLAIN,
    combine: Combine = Combine.SUM,
) -> Buffer:
    """Adds a node that runs `broadcast`, and returns `out`. A multiplication becomes an epilogue if it can."""
    if term is Term.MULTIPLY and epilogue == PLAIN:
        for x, factors in (operands, operands[::-1]):
            if x.shape == out.shape and factors.shape in multiplier_shapes(out):
                return tape.add(Pointwise(x, out, Epilogue(multiplier=factors)))
    return tape.emit(operands, out, lambda to, fused: broadcast(term, operands, to, fused, combine), epilogue)


def sum_over_pixels(tape: Tape, x: Buffer, y: Buffer, scale: float) -> None:
    """Adds the node that writes `scale` times each channel's sum in each image to `y`, and records its gradient."""

    def backward(dy: Buffer) -> None:
        if earlier := tape.gradients.get(x):  # An epilogue can add a gradient that is the same for every pixel.
            scaled = tape.pointwise(dy, Epilogue(scale), earlier.dtype)
            tape.gradients[x] = tape.pointwise(earlier, Epilogue(addend=scaled))
        else:
            tape.gradients[x] = emit_terms(tape, Term.COPY, [dy], tape.temporary(x.shape), Epilogue(scale))

    tape.add(PixelSum(x, y, Epilogue(scale)))
    tape.on_gradients([y], backward)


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
