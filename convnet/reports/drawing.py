"""Draws a network in SVG."""

import unicodedata

import numpy as np

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.reports.captions import edge_caption, layer_caption
from convnet.reports.layout import Part, centres_of, rows_of
from convnet.reports.markup import Content, Markup, note, tag

MAX_EDGES, MAX_LETTERS = 3000, 34
LETTER, LINE, PADDING, GAP = 7.3, 15, 5, 18  # pixels
MIN_BEND, MAX_BEND, BEND_SLOPE = 7, 46, 0.14  # They set the height in which an edge moves across.
ARROW = 6
MIN_SCALE = 0.8  # A narrower page scrolls.


def network_section(network: Network) -> Content:
    if len(network.edges) > MAX_EDGES:
        return note(f"Its {len(network.edges):,} edges are more than the {MAX_EDGES:,} that can be drawn here.")
    drawing = _Drawing(network)
    size = f"max-width: {drawing.width:.0f}px; min-width: {drawing.width * MIN_SCALE:.0f}px"
    middle = tag("i")  # A narrow page starts to scroll from here.
    return [
        note("Shapes are channels x height x width. Edges that meet are summed, unless they go into different slices."),
        tag("div", tag("div", middle, drawing.svg(), style=size), class_="network"),
    ]


class _Drawing:
    def __init__(self, network: Network) -> None:
        self._network, self._rows = network, rows_of(network)
        self._captions = {
            part: layer_caption(part) if isinstance(part, Layer) else edge_caption(part) for part in self._rows
        }
        widths = {part: np.full(len(rows), float(GAP)) for part, rows in self._rows.items()}
        for part, own in widths.items():
            own[-1] += self._width(part)  # An edge's caption is in its last row.
        self._x = centres_of(network, self._rows, widths)
        self.width = max(self._x[part] + own.max() / 2 for part, own in widths.items())

        # Each row has room for edges to fan out, for its captions, and for edges to gather.
        bands = np.zeros((max(rows.stop for rows in self._rows.values()), 3))
        for part, rows in self._rows.items():
            bands[rows[-1], 1] = max(bands[rows[-1], 1], self._height(part))
        for edge in network.edges:
            source, dest = self._ends(edge)
            for place, end, more in ((self._rows[edge][0], 0), source, 0), ((self._rows[edge][-1], 2), dest, ARROW):
                bend = min(MIN_BEND + BEND_SLOPE * abs(self._x[edge] - self._x[end]), MAX_BEND) + more
                bands[place] = max(bands[place], bend)
        self._bottoms = 1 + bands.cumsum().reshape(bands.shape)

    def svg(self) -> Markup:
        arrow = tag(
            "marker",
            tag("path", d="M1 1L7 4L1 7z"),
            id="arrow",
            refX=7,
            refY=4,
            markerWidth=8,
            markerHeight=8,
            markerUnits="userSpaceOnUse",
            orient="auto",
        )
        box = f"0 0 {self.width:.0f} {self._bottoms[-1, -1] + 2:.0f}"
        wires = map(self._wire, self._network.edges)
        return tag("svg", arrow, wires, map(self._box, self._rows), viewBox=box, aria_label="The network")

    def _ends(self, edge: Edge) -> tuple[Layer, Layer]:
        return self._network.layers[edge.config.source], self._network.layers[edge.config.dest]

    def _width(self, part: Part) -> float:
        letters = max((_columns_in(_shortened(line)) for line in self._captions[part]), default=0)
        return LETTER * letters + 4 * PADDING * isinstance(part, Layer)

    def _height(self, part: Part) -> float:
        return LINE * len(self._captions[part]) + 2 * PADDING * isinstance(part, Layer)

    def _top(self, part: Part) -> float:
        above, below, _ = self._bottoms[self._rows[part][-1]]
        return (above + below - self._height(part)) / 2

    def _wire(self, edge: Edge) -> Markup:
        (source, dest), rows, x = self._ends(edge), self._rows[edge], self._x[edge]
        start, end = self._x[source], self._x[dest]
        if len(dest.incoming) > 1:  # Each edge ends at a point of its own on the layer.
            order = sorted(dest.incoming, key=self._x.__getitem__)
            end += ((order.index(edge) + 0.5) / len(order) - 0.5) * min(self._width(dest) - 8, 16 * len(order))
        leaves, fanned = self._bottoms[rows[0] - 1, 2], self._bottoms[rows[0], 0]
        _, turns, arrives = self._bottoms[rows[-1]]
        d = (
            f"M{start:.1f} {self._top(source) + self._height(source):.1f}V{leaves:.1f}{_bend(start, leaves, x, fanned)}"
            f"V{turns:.1f}{_bend(x, turns, end, arrives - ARROW)}V{self._top(dest):.1f}"
        )
        return tag("path", d=d, class_="wire" + " tied" * bool(edge.config.tied_to))

    def _box(self, part: Part) -> Content:
        if not (lines := self._captions[part]):
            return ""
        x, top, width, is_layer = self._x[part], self._top(part), self._width(part), isinstance(part, Layer)
        texts = (
            tag(
                "text",
                _shortened(line),
                x=f"{x:.1f}",
                y=f"{top + PADDING * is_layer + LINE * index + 11.5:.1f}",
                class_="name" if is_layer and not index else None,
            )
            for index, line in enumerate(lines)
        )
        place = {"x": x - width / 2, "y": top, "width": width, "height": self._height(part), "rx": PADDING}
        kind = "layer" + " end" * (part.is_input or part.is_output) if isinstance(part, Layer) else "edge"
        whole = "\n".join(lines if is_layer else [part.name, *lines])
        rectangle = tag("rect", **{name: f"{value:.1f}" for name, value in place.items()})
        return tag("g", tag("title", whole), rectangle, texts, class_=kind)


def _bend(x: float, y: float, to_x: float, to_y: float) -> str:
    middle = (y + to_y) / 2
    return f"C{x:.1f} {middle:.1f} {to_x:.1f} {middle:.1f} {to_x:.1f} {to_y:.1f}"


def _shortened(line: str) -> str:
    """Shortens a line in its middle, because names tend to differ at their ends."""
    return line if len(line) <= MAX_LETTERS else f"{line[: MAX_LETTERS // 2]}…{line[1 - MAX_LETTERS // 2 :]}"


def _columns_in(line: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in line)
