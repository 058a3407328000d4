"""Passes from a graph's nodes to launches. `keep` has the temporaries that are read after the program has run."""

from collections import Counter
from collections.abc import Collection, Sequence

from convnet.errors import concerning
from convnet.graph.nodes import Node, Pointwise
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


def prune(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Drops the nodes that affect neither `keep` nor any memory that outlives the program."""
    needed, live = set(keep), []
    for node in reversed(nodes):
        if any(out in needed or out.memory.address for out in node.outputs):
            needed.update(node.reads())
            live.append(node)
    return live[::-1]


def fuse(nodes: Sequence[Node], keep: Collection[Buffer]) -> list[Node]:
    """Moves each pointwise node into the op before it, where nothing else reads what lies between them."""
    readers = Counter([*keep, *(buffer for node in nodes for buffer in node.reads())])
    producers: dict[Buffer, Node] = {}
    fused: dict[Node, None] = {}  # an ordered set
    for node in nodes:
        if isinstance(node, Pointwise) and readers[node.inputs[0]] == 1:
            producer = producers.get(node.inputs[0])
            if producer and producer.absorb(node):
                del fused[producer]  # it takes the later place, where the epilogue's operands are ready
                node = producer
        fused[node] = None
        producers[node.outputs[0]] = node
    return list(fused)


def lower(nodes: Sequence[Node]) -> list[Launch]:
    launches = []
    for node in nodes:
        with concerning(node.label):
            for launch in node.launches():
                launch.label = node.label
                launches.append(launch)
    return launches
