"""Places a network's layers and edges in rows and columns, from the inputs down."""

from collections.abc import Mapping

import numpy as np

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network

Part = Layer | Edge


def rows_of(network: Network) -> dict[Part, range]:
    """Returns the rows of each part, from the top. A layer has an even row, and an edge all those between its ends."""
    rows: dict[Part, range] = {}
    for layer in network.layers.values():
        starts = {edge: rows[network.layers[edge.config.source]].stop for edge in layer.incoming}
        row = max(starts.values(), default=-1) + 1
        rows |= {edge: range(start, row) for edge, start in starts.items()}
        rows[layer] = range(row, row + 1)
    return rows


def centres_of(network: Network, rows: Mapping[Part, range], widths: Mapping[Part, np.ndarray]) -> dict[Part, float]:
    """Returns each part's position across the page, from 0. A part has a width in each of its rows, and none overlap.

    Each column is halfway between where it would be if all were pushed to the left, and to the right.
    """
    columns = _columns(network, rows)
    halves = [np.concatenate([widths[part] for part in column]) / 2 for column in columns]

    def pushed(order: range) -> tuple[np.ndarray, float]:
        taken, centres = np.zeros(max(own.stop for own in rows.values())), np.empty(len(columns))
        for index in order:
            own = taken[rows[columns[index][0]].start :][: len(halves[index])]
            centres[index] = (own + halves[index]).max()
            own[:] = centres[index] + halves[index]
        return centres, taken.max()

    (from_left, width), (from_right, _) = pushed(range(len(columns))), pushed(range(len(columns))[::-1])
    centres = (from_left + width - from_right) / 2
    return {part: centre for column, centre in zip(columns, centres.tolist(), strict=True) for part in column}


def _columns(network: Network, rows: Mapping[Part, range]) -> list[list[Part]]:
    """Returns the chains that neither branch nor join, from left to right."""
    above: dict[Part, list[Part]] = {layer: [*layer.incoming] for layer in network.layers.values()}
    above |= {edge: [network.layers[edge.config.source]] for edge in network.edges}
    below: dict[Part, list[Part]] = {part: [] for part in rows}
    for part in rows:
        for parent in above[part]:
            below[parent].append(part)
    columns: list[list[Part]] = []
    column_of: dict[Part, list[Part]] = {}
    for part in rows:
        parents = above[part]
        if len(parents) == 1 and len(below[parents[0]]) == 1:
            column_of[part] = column_of[parents[0]]
            column_of[part].append(part)
            continue
        # A branch goes beside its last sibling so far, and a join beside the middle one of its edges.
        siblings = [sibling for sibling in below[parents[0]] if sibling in column_of] if parents else []
        places = sorted(columns.index(column_of[other]) for other in siblings[-1:] or parents)
        column_of[part] = [part]
        columns.insert(places[len(places) // 2] + 1 if places else len(columns), column_of[part])
    return columns
