"""Prunes and fuses nodes, and lowers them to launches. `keep` has the temporaries that are read after the program."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from convnet.ir.nodes import Affine, ChannelCopy, ChannelStatistics, ImageNode, Node, PixelSum, Pointwise
from convnet.support.errors import concerning
from cudamat.ops.channels import Piece
from cudamat.ops.epilogue import PLAIN, Activation, relu_mask_for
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


def fuse(
    nodes: Sequence[Node], keep: Collection[Buffer], add_probes: Callable[[Sequence[Node]], list[Node]] = list
) -> list[Node]:
    """Saves passes over memory. Results change by rounding alone.

    `add_probes` sees the nodes while they still write every value that is rounded, as a prologue's result is.
    """
    _recompute_activation_inputs(nodes)
    nodes = _absorb_earlier(_absorb_pointwise(nodes, keep), keep)
    nodes = _move_into_prologues(add_probes(_merge_into_readers(nodes, keep)), keep)
    _read_relu_masks(nodes)
    _sum_in_epilogues(nodes)
    return nodes


def concatenate_in_place(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Lets a GPU write each part of a concatenation straight into it. This must be the last pass."""
    readers, producers, dropped = _readers(nodes, keep), _producers(nodes), set()

    def is_movable(piece: Piece) -> bool:
        if not (part := piece.source) or not isinstance(producer := producers.get(part), ImageNode):
            return False
        return (
            readers[part] == 1
            and producer.can_write_channel_range
            and part.pitch == piece.channels
            and not part.pitch % 8
        )

    for node in reversed(nodes):  # An inner concatenation needs its place in the outer one.
        if isinstance(node, ChannelCopy) and node.outputs[0].device.is_gpu and node.epilogue.without_sums() == PLAIN:
            if not all(map(is_movable, node.pieces)):
                continue
            first = 0
            for part in node.inputs:
                producers[part].outputs[0] = ChannelRange(node.outputs[0], first, part.pitch)
                first += part.pitch
            dropped.add(node)
    return [node for node in nodes if node not in dropped]


def _recompute_activation_inputs(nodes: Sequence[Node]) -> None:
    """Lets an activation's backward pass apply the batch norm before it again, so that its result need not be stored.

    The batch norm's backward pass reads the same input for its sums.
    """
    producers = _producers(nodes)
    for node in nodes:
        if isinstance(node, Pointwise) and (backward := node.epilogue.backward) and backward.activation.needs_input:
            norm = producers.get(backward.operand)
            if isinstance(norm, Affine) and (x := norm.inputs[0]).dtype is backward.operand.dtype:
                node.epilogue = node.epilogue._replace(backward=backward._replace(operand=x, table=norm.inputs[1]))


def _absorb_pointwise(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Moves each pointwise node into the node before it, where nothing else reads what lies between them."""
    readers = _readers(nodes, keep)
    producers: dict[Buffer, Node] = {}
    fused: dict[Node, None] = {}  # It is an ordered set.
    for node in nodes:
        for later in node.equivalents() if isinstance(node, Pointwise) else ():
            producer = producers.get(later.inputs[0])
            if producer and readers[later.inputs[0]] == 1 and producer.absorb(later):
                del fused[producer]  # It takes the later place, where the epilogue's operands are ready.
                node = producer
                break
        fused[node] = None
        producers[node.outputs[0]] = node
    return list(fused)


def _absorb_earlier(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Lets a node compute an operand itself, where nothing else reads that."""
    readers, producers, absorbed = _readers(nodes, keep), _producers(nodes), set()
    for node in nodes:
        for operand in node.reads():
            if readers[operand] == 1 and (earlier := producers.get(operand)) and node.absorb_earlier(earlier):
                absorbed.add(earlier)
    return [node for node in nodes if node not in absorbed]


def _merge_into_readers(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Drops each node whose readers can compute its output as they go."""
    readers = _reading_nodes(nodes)
    replacements: dict[Node, Node | None] = {}
    for node in nodes:
        is_free = node not in replacements and node.outputs[0] not in keep
        if is_free and (merged := node.merged_into(readers[node.outputs[0]])):
            for old, new in merged.items():
                if new:
                    new.label = old.label
            replacements |= {node: None, **merged}
    return [*filter(None, (replacements.get(node, node) for node in nodes))]


def _move_into_prologues(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Drops each node whose work all of its readers can do as they load, in both passes."""
    readers, dropped = _reading_nodes(nodes), set()
    for node in nodes:
        out, own = node.outputs[0], readers[node.outputs[0]]
        if not (prologue := node.as_prologue()) or out in keep or node.inputs[0].dtype is not out.dtype:
            continue
        if 0 < len(set(own)) == len(own) and all(reader.can_recompute(out, prologue) for reader in own):
            for reader in own:
                reader.recompute(out, prologue, node.inputs[0])
            dropped.add(node)
    return [node for node in nodes if node not in dropped]


def _read_relu_masks(nodes: Sequence[Node]) -> None:
    """Lets a ReLU's backward pass read a bit for each unit, and not its value, where the forward pass can write it."""
    producers = _producers(nodes)
    for node in nodes:
        if (
            isinstance(node, ImageNode)
            and (backward := node.epilogue.backward)
            and backward.activation is Activation.RELU
            and not backward.table
        ):
            producer = producers.get(backward.operand)
            if isinstance(producer, Affine) and (relu_mask := relu_mask_for(backward.operand)):
                producer.outputs[1:] = producer.outputs[1:] or [relu_mask]
                node.epilogue = node.epilogue._replace(backward=backward._replace(operand=producer.outputs[1]))


def _sum_in_epilogues(nodes: Sequence[Node]) -> None:
    """Asks the node that writes a batch norm's or a global pool's input to compute the sums too."""
    producers, written = _producers(nodes), {node.outputs[0]: position for position, node in enumerate(nodes)}
    # Nodes that need only plain sums go last, so that they can use those of another node.
    for node in sorted(nodes, key=lambda node: isinstance(node, ChannelStatistics) and not node.needs_products):
        if not (node.inputs and isinstance(producer := producers.get(node.inputs[0]), ImageNode)):
            continue
        if isinstance(node, PixelSum):
            producer.epilogue = producer.epilogue._replace(pixel_sums=node.sums)
        elif isinstance(node, ChannelStatistics):
            measured, paired = node.inputs[0], node.sums.paired
            can_pair = not paired or (paired.dtype is measured.dtype and written.get(paired, -1) < written[measured])
            if can_pair and not producer.epilogue.sums:
                producer.epilogue = producer.epilogue._replace(sums=node.sums)
            elif producer.epilogue.sums and not node.needs_products:
                node.sums = producer.epilogue.sums


def _readers(nodes: Sequence[Node], keep: Collection[Buffer]) -> Counter[Buffer]:
    return Counter([*keep, *(buffer for node in nodes for buffer in node.reads())])


def _reading_nodes(nodes: Sequence[Node]) -> dict[Buffer, list[Node]]:
    readers = defaultdict(list)
    for node in nodes:
        for buffer in node.reads():
            readers[buffer].append(node)
    return readers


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
