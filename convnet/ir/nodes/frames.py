"""Frames as nodes. Inside a graph they follow one another in the batch; outside, they lie side by side in channels."""

from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.rearrange import Stacking, stack_frames, unstack_frames
from cudamat.runtime.memory import Buffer


def stacked(graph: Graph, label: str, x: Buffer, stacking: Stacking, epilogue: Epilogue = PLAIN) -> Buffer:
    if stacking.is_idle and epilogue == PLAIN:
        return x
    out = graph.temporary(stacking.stacked(x.shape), x.dtype)
    return graph.add(ImageOp(label, [x], out, lambda to, ending: stack_frames(x, to, stacking, ending), epilogue))


def unstacked(graph: Graph, label: str, x: Buffer, stacking: Stacking, out: Buffer | None = None) -> Buffer:
    """The gradient of `stacked`, and the reverse of it where no frame is in two windows."""
    if stacking.is_idle and not out:
        return x
    out = out or graph.temporary(stacking.unstacked(x.shape), x.dtype)
    return graph.add(ImageOp(label, [x], out, lambda to, ending: unstack_frames(x, to, stacking, ending)))


def into_channels(graph: Graph, label: str, x: Buffer, frames: int) -> Buffer:
    whole = Stacking(frames, frames)
    if (out := stacked(graph, label, x, whole)) is not x:
        graph.on_gradient(out, lambda dy: graph.add_gradient(label, x, unstacked(graph, label, dy, whole)))
    return out


def into_batch(graph: Graph, label: str, x: Buffer, frames: int) -> Buffer:
    whole = Stacking(frames, frames)
    if (out := unstacked(graph, label, x, whole)) is not x:
        graph.on_gradient(out, lambda dy: graph.add_gradient(label, x, stacked(graph, label, dy, whole)))
    return out
