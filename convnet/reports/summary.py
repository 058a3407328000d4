"""Builds the table of a network's layers."""

from rich import box
from rich.table import Column, Table

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.layer import Layer, slices_of
from convnet.formats.pbtxt.network import Network
from convnet.reports.captions import describe_stages


def layer_table(network: Network, with_aliases: bool = False) -> Table:
    """Returns a row for each layer. FLOPs are those of one sample's forward matmuls, two for each multiply-add.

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
    above, layers = "", list(network.layers.values())
    if with_aliases:  # For a reader who picks a layer, the file's order is clearer.
        layers = [network.layers[config.name] for config in network.model.layer]
        if with_aliases := any(layer.config.alias for layer in layers):
            table.add_column("Also called", overflow="fold")
    for layer in layers:
        count, flops = _parameter_count(layer), sum(edge.flops for edge in layer.incoming)
        recipe = _recipe(layer, above)
        cells = layer.name, recipe, layer.size_in_words, f"{count:,}" if count else "", _abbreviated(flops)
        table.add_row(*cells, *[", ".join(layer.config.alias)] * with_aliases)
        above = layer.name
    return table


def _parameter_count(layer: Layer) -> int:
    return sum(parameter.size for parameter in layer.all_parameters if parameter.is_trainable)


def _recipe(layer: Layer, above: str) -> str:
    """Describes a layer: `a + b` is a sum, and `[a | b]` a concatenation. A lone source that is `above` is left out."""

    def into(name: str) -> str:
        edges = [edge for edge in layer.incoming if edge.is_summed and edge.config.dest_slice == name]
        return " + ".join(_term(edge, above if len(layer.incoming) == 1 else "") for edge in edges)

    parts = [into(name) for name in slices_of(layer.config)]
    joined = f"[{' | '.join(part or '0' for part in parts)}]" if any(parts) else ""
    stages = [
        " + ".join(filter(None, [into(""), joined])) or "data",
        *(f"{edge.describe()} from {_source(edge)}" for edge in layer.incoming if not edge.is_summed),
        describe_stages(layer),
    ]
    return ", ".join(filter(None, stages))


def _source(edge: Edge) -> str:
    return edge.config.source + (f"[{edge.config.source_slice}]" if edge.config.source_slice else "")


def _term(edge: Edge, implied_source: str) -> str:
    source = _source(edge)
    if edge.is_identity:
        return source
    recipe = "tied " * bool(edge.config.tied_to) + edge.describe()
    return recipe if source == implied_source else f"{recipe} of {source}"


def _abbreviated(count: int) -> str:
    for power, suffix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {suffix}"
    return str(count or "")
