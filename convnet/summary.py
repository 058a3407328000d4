"""What the commands print before they start: the table of layers, and where they run."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from convnet.layer import Layer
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
    """FLOPs are those of the products in one case's forward pass, two for each multiply-add."""
    table = Table(
        *(Column(title, overflow="fold") for title in ("Layer", "From", "Shape")),
        Column("Parameters", f"{sum(parameter.size for parameter in network.parameters):,}", justify="right"),
        Column("FLOPs", _abbreviated(sum(edge.flops for edge in network.edges)), justify="right"),
        box=box.SIMPLE,
        show_edge=False,
        show_footer=True,
    )
    for layer in network.layers.values():
        count = sum(parameter.size for edge in layer.incoming for parameter in edge.parameters)
        flops = sum(edge.flops for edge in layer.incoming)
        table.add_row(layer.name, _recipe(layer), str(layer.shape), f"{count:,}" if count else "", _abbreviated(flops))
    return table


def device_line(device: Device, precision: Precision) -> str:
    hint = " Its tensor cores are several times faster: try --precision bfloat16."
    return f"Running on {device} in {precision}.{hint if leaves_tensor_cores_idle(device, precision) else ''}"


def _recipe(layer: Layer) -> str:
    is_join = len(layer.incoming) > 1
    edges = " + ".join(edge.describe() + f" of {edge.config.source}" * is_join for edge in layer.incoming)
    dropout = f"dropout {layer.config.dropprob:g}" if layer.config.dropprob else ""
    return ", ".join(
        filter(None, [edges or "data", ACTIVATION_WORDS.get(layer.activation, layer.activation.lower()), dropout])
    )


def _abbreviated(count: int) -> str:
    for power, suffix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {suffix}"
    return str(count or "")
