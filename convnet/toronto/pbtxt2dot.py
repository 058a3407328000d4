"""Writes a network as a Graphviz graph, for `pbtxt2dot`."""

from pathlib import Path

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.reports.captions import edge_caption, layer_caption
from convnet.support.errors import concerning
from convnet.support.overwrite_guard import OverwriteGuard

# Graphviz gives backslashes a meaning in labels, and reads HTML's entities there.
ESCAPES = {code: f"\\\\x{code:02x}" for code in range(32)} | str.maketrans(
    {"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}
)


def write_dot(path: Path, output: Path, overwrite: bool = False) -> None:
    model = read_config(path, schema.Model)
    with concerning(path):
        network = Network(model)
    guard = OverwriteGuard("pbtxt2dot", [output], overwrite, [path, *input_paths(model)])
    with guard.replacing() as (file,):
        file.write(_graph(network).encode())


def _graph(network: Network) -> str:
    """Returns the graph's text. Nodes are numbered, so that names appear only in labels."""
    numbers = {name: number for number, name in enumerate(network.layers)}
    lines = ['node [shape=box, style=rounded, fontname="Helvetica"]', 'edge [fontname="Helvetica", fontsize=11]']
    for layer in network.layers.values():
        style = ', style="rounded,filled", fillcolor="#e8f0fb"' * (layer.is_input or layer.is_output)
        lines.append(f"layer{numbers[layer.name]} [label={_quoted(layer_caption(layer))}{style}]")
    for edge in network.edges:
        ends = f"layer{numbers[edge.config.source]} -> layer{numbers[edge.config.dest]}"
        lines.append(f"{ends} [label={_quoted(edge_caption(edge))}{', style=dashed' * bool(edge.config.tied_to)}]")
    return "digraph network {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _quoted(lines: list[str]) -> str:
    return '"' + "\n".join(lines).translate(ESCAPES) + '"'
