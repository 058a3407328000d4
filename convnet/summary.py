"""What the commands print before they start: the table of layers, and where they run."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from convnet.edges.base import Edge
from convnet.edges.identity import Identity
from convnet.layer import Layer, slices_of
from convnet.network import Network
from convnet.precision import Precision, leaves_tensor_cores_idle
from cudamat.runtime.memory import Device

ACTIVATION_WORDS = {"LINEAR": "", "RECTIFIED_LINEAR": "relu"}


def open_console() -> Console:
    """Names from users' files stay plain text. Off a terminal, nothing is wrapped."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def layer_table(network: Network) -> Table:
    """FLOPs are those of the products in one case's forward pass, two for each multiply-add.

    Batch norm's running statistics do not count as parameters.
    """
    table = Table(
        *(Column(title, overflow="fold") for title in ("Layer", "From", "Shape")),
        Column("Parameters", f"{sum(map(_parameter_count, network.layers.values())):,}", justify="right"),
        Column("FLOPs", _abbreviated(sum(edge.flops for edge in network.edges)), justify="right"),
        box=box.SIMPLE,
        show_edge=False,
        show_footer=True,
    )
    above = ""
    for layer in network.layers.values():
        count, flops = _parameter_count(layer), sum(edge.flops for edge in layer.incoming)
        recipe = _recipe(layer, above)
        table.add_row(layer.name, recipe, str(layer.shape), f"{count:,}" if count else "", _abbreviated(flops))
        above = layer.name
    return table


def device_line(device: Device, precision: Precision) -> str:
    hint = " Its tensor cores are several times faster: try --precision bfloat16."
    return f"Running on {device} in {precision}.{hint if leaves_tensor_cores_idle(device, precision) else ''}"


def _parameter_count(layer: Layer) -> int:
    parameters = [*layer.parameters, *(parameter for edge in layer.incoming for parameter in edge.parameters)]
    return sum(parameter.size for parameter in parameters if not parameter.is_statistic)


def _recipe(layer: Layer, above: str) -> str:
    """`a + b` is a sum, and `[a | b]` joins slices. A lone edge from the layer `above` goes without its source."""

    def into(name: str) -> str:
        edges = [edge for edge in layer.incoming if edge.config.dest_slice == name]
        return " + ".join(_term(edge, above if len(layer.incoming) == 1 else "") for edge in edges)

    parts = [into(name) for name in slices_of(layer.config)]
    joined = f"[{' | '.join(part or '0' for part in parts)}]" if any(parts) else ""
    stages = [
        " + ".join(filter(None, [into(""), joined])) or "data",
        "batch norm" if layer.config.batch_normalize else "",
        ACTIVATION_WORDS.get(layer.activation, layer.activation.lower().replace("_", " ")),
        f"dropout {layer.config.dropprob:g}" if layer.config.dropprob else "",
    ]
    return ", ".join(filter(None, stages))


def _term(edge: Edge, implied_source: str) -> str:
    source = edge.config.source + (f"[{edge.config.source_slice}]" if edge.config.source_slice else "")
    if isinstance(edge, Identity):
        return source
    return edge.describe() if source == implied_source else f"{edge.describe()} of {source}"


def _abbreviated(count: int) -> str:
    for power, suffix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {suffix}"
    return str(count or "")
