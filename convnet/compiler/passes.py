"""Passes from a graph's nodes to launches. `keep` has the temporaries that are read after the program has run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from convnet.ir.nodes.batch_norm import Affine, Measuring
from convnet.ir.nodes.nodes import ImageOp, Node, Pointwise
from convnet.ir.nodes.pooling import PoolingGradient
from convnet.ir.nodes.slices import Assembly
from convnet.support.errors import concerning
from cudamat.ops.channels import Piece
from cudamat.ops.epilogue import PLAIN, Activation, signs_for
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.ranges import ChannelRange


def prune(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Drops the nodes that affect neither `keep` nor any memory that outlives the program."""
    needed, live = set(keep), []
    for node in reversed(nodes):
        if any(out in needed or out.memory.address for out in node.outputs):
            needed.update(node.reads())
            live.append(node)
    return live[::-1]


def fuse(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Saves passes over memory. Results change by rounding alone."""
    nodes = _absorb_earlier(_absorb_pointwise(nodes, keep), keep)
    nodes = _skip_pool_gradients(nodes)
    _gate_by_signs(nodes)
    _sum_on_the_way(nodes)
    return nodes


def join_in_place(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """On a GPU, has each part of a concatenation written straight into it. It must be the last pass."""
    readers, producers, dropped = _readers(nodes, keep), _producers(nodes), set()

    def is_movable(piece: Piece) -> bool:
        if not (part := piece.source) or not isinstance(producer := producers.get(part), ImageOp):
            return False
        return readers[part] == 1 and producer.can_write_a_range and part.pitch == piece.channels and not part.pitch % 8

    for node in reversed(nodes):  # so that a join within a join knows its place
        if isinstance(node, Assembly) and node.outputs[0].device.is_gpu and node.epilogue == PLAIN:
            if not all(map(is_movable, node.pieces)):
                continue
            first = 0
            for part in node.inputs:
                producers[part].outputs[0] = ChannelRange(node.outputs[0], first, part.pitch)
                first += part.pitch
            dropped.add(node)
    return [node for node in nodes if node not in dropped]


def _absorb_pointwise(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Moves each pointwise node into the op before it, where nothing else reads what lies between them."""
    readers = _readers(nodes, keep)
    producers: dict[Buffer, Node] = {}
    fused: dict[Node, None] = {}  # an ordered set
    for node in nodes:
        for later in node.orders() if isinstance(node, Pointwise) else ():
            producer = producers.get(later.inputs[0])
            if producer and readers[later.inputs[0]] == 1 and producer.absorb(later):
                del fused[producer]  # it takes the later place, where the epilogue's operands are ready
                node = producer
                break
        fused[node] = None
        producers[node.outputs[0]] = node
    return list(fused)


def _absorb_earlier(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Lets a node compute its input as it reads it, where nothing else reads that."""
    readers, producers, absorbed = _readers(nodes, keep), _producers(nodes), set()
    for node in nodes:
        earlier = producers.get(node.inputs[0]) if node.inputs and readers[node.inputs[0]] == 1 else None
        if earlier and node.absorb_earlier(earlier):
            absorbed.add(earlier)
    return [node for node in nodes if node not in absorbed]


def _skip_pool_gradients(nodes: Sequence[Node]) -> list[Node]:
    """A max pool's gradient is large and mostly zeros. Where only a batch norm reads it, it is never written."""
    readers: dict[Buffer, list[Node]] = defaultdict(list)
    for node in nodes:
        for buffer in node.reads():
            readers[buffer].append(node)
    replacements: dict[Node, Node | None] = {}
    for node in nodes:
        own = readers[node.outputs[0]]
        if isinstance(node, PoolingGradient) and len(own) == 2 and (merged := node.merged_with(*own)):
            replacements |= {node: None, **dict(zip(own, merged, strict=True))}
    return [*filter(None, (replacements.get(node, node) for node in nodes))]


def _gate_by_signs(nodes: Sequence[Node]) -> None:
    """A ReLU's gradient reads a bit for each unit, and not its value, where the forward pass can write those."""
    producers = _producers(nodes)
    for node in nodes:
        if isinstance(node, ImageOp) and (gate := node.epilogue.gate) and gate.activation is Activation.RELU:
            producer = producers.get(gate.operand)
            if isinstance(producer, Affine) and (signs := signs_for(gate.operand)):
                producer.outputs[1:] = producer.outputs[1:] or [signs]
                node.epilogue = node.epilogue._replace(gate=gate._replace(operand=producer.outputs[1]))


def _sum_on_the_way(nodes: Sequence[Node]) -> None:
    """Asks the op that writes what a batch norm measures to add it up too."""
    producers, written = _producers(nodes), {node.outputs[0]: position for position, node in enumerate(nodes)}
    for node in nodes:
        if isinstance(node, Measuring) and isinstance(producer := producers.get(node.inputs[0]), ImageOp):
            measured, paired = node.inputs[0], node.sums.paired
            can_pair = not paired or (paired.dtype is measured.dtype and written[paired] < written[measured])
            if can_pair and not producer.epilogue.sums:
                producer.epilogue = producer.epilogue._replace(sums=node.sums)


def _readers(nodes: Sequence[Node], keep: Collection[Buffer]) -> Counter[Buffer]:
    return Counter([*keep, *(buffer for node in nodes for buffer in node.reads())])


def _producers(nodes: Sequence[Node]) -> dict[Buffer, Node]:
    return {node.outputs[0]: node for node in nodes}


def lower(nodes: Sequence[Node]) -> list[Launch]:
    launches = []
    for node in nodes:
        with concerning(node.label):
            for launch in node.launches():
                launch.label = node.label
                launches.append(launch)
    return launches
