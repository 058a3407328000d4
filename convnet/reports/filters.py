"""Draws the first edges' filters, and those of edges marked `display`."""

from collections.abc import Callable

import numpy as np

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.heads import is_trained
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.parameters import Parameter
from convnet.reports.markup import Content, note, tag
from convnet.reports.pictures import MAX_PLANES, picture, planes_of

MAX_EDGES, MAX_FILTERS = 16, 128


def filters_section(network: Network, value_of: Callable[[Parameter], np.ndarray]) -> Content:
    """Returns the section of a report. `value_of` gives a parameter's values in its own shape."""
    if not (edges := _edges_to_show(network)):
        if any(edge.parameters for edge in network.edges):
            return note("The first edges with weights are recurrent, and have no filters to picture.")
        return note("No edge has weights.")
    return [
        note("Mid-grey is zero, and each filter has a scale of its own."),
        [
            [
                tag("h3", f"{edge.name} ({edge.describe()})"),
                _filters(edge, network.layers[edge.config.source], value_of),
            ]
            for edge in edges[:MAX_EDGES]
        ],
        note(f"These are the first {MAX_EDGES} of {len(edges)} edges.") if len(edges) > MAX_EDGES else "",
    ]


def _edges_to_show(network: Network) -> list[Edge]:
    """Returns the edges whose filters are drawn. Of edges that share their weights, only the first is."""
    is_raw: dict[str, bool] = {}  # It says whether no weights come before a layer.
    chosen: dict[Parameter, Edge] = {}
    for layer in network.layers.values():
        is_raw[layer.name] = all(is_raw[e.config.source] and not is_trained(e) for e in layer.incoming)
        for edge in layer.incoming:
            if edge.op.has_filters and (is_raw[edge.config.source] or edge.config.display):
                chosen.setdefault(edge.op.parameters["weight"], edge)
    return [*chosen.values()]


def _filters(edge: Edge, source: Layer, value_of: Callable[[Parameter], np.ndarray]) -> Content:
    filters, remark = edge.op.filter_images(value_of(edge.op.parameters["weight"]), source.shape)
    count, sides, remarks = len(filters), filters.shape[2:], [remark] * bool(remark)
    if not np.isfinite(filters[:MAX_FILTERS]).all():
        return note("Its weights are no longer finite.")
    if sides == (1, 1):
        why = f"{source.label} is flat" if source.shape[:2] == (1, 1) else "each sees one pixel"
        matrix = picture(filters.reshape(1, count, -1, 1)[:, :1024, :1024], f"weights of {edge.name}", is_signed=True)
        remark = f"Its filters are not pictures, as {why}. Here each is a row of weights, and all share one scale."
        return [tag("div", matrix, class_="tiles large"), note(remark)]
    is_color = source.frame.channels == 3 and not edge.config.source_slice and edge.config.groups == 1
    stacks = [planes_of(own, 3 if is_color else 1, source.config.preprocessing.bgr) for own in filters[:MAX_FILTERS]]
    if count > MAX_FILTERS:
        remarks.append(f"These are the first {MAX_FILTERS} of {count:,}.")
    if (planes := len(stacks[0])) > 1:
        part = f"the first {MAX_PLANES} of " * (planes > MAX_PLANES)
        remarks.append(f"Each shows {part}its {planes:,} {'frames' if is_color else 'channels'}.")
    tiles = (picture(stack, f"filter {index}", is_signed=True) for index, stack in enumerate(stacks))
    return [tag("div", tiles, class_="tiles" + " large" * (planes > 1)), note(" ".join(remarks)) if remarks else ""]
