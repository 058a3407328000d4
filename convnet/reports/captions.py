"""Writes the lines of text that label layers and edges, in a table, a drawing or Graphviz."""

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.layer import Layer, slices_of

ACTIVATION_WORDS = {"LINEAR": "", "RECTIFIED_LINEAR": "relu"}


def describe_stages(layer: Layer) -> str:
    """Returns what a layer does after it has summed its edges, such as "batch norm, relu"."""
    config = layer.config
    stages = [
        "batch norm" * config.batch_normalize,
        ACTIVATION_WORDS.get(layer.activation, layer.activation.lower().replace("_", " ")),
        f"{'Gaussian ' * config.gaussian_dropout}dropout {config.dropprob:g}" * bool(config.dropprob),
    ]
    return ", ".join(filter(None, stages))


def layer_caption(layer: Layer) -> list[str]:
    """Returns the lines of a layer's caption, its name first."""
    lines = [
        layer.size_in_words if layer.frames > 1 else "x".join(map(str, layer.shape.result_shape)),
        describe_stages(layer),
        f"data of {layer.config.tied_data}" * bool(layer.config.tied_data),
    ]
    if slices := slices_of(layer.config):
        lines.append("slices " + " | ".join(str(len(channels)) for channels in slices.values()))
    return [layer.name, *filter(None, lines)]


def edge_caption(edge: Edge) -> list[str]:
    config = edge.config
    lines = [
        f"from {config.source_slice}" * bool(config.source_slice),
        "" if edge.is_identity else edge.describe(),
        f"tied to {config.tied_to}" * bool(config.tied_to),
        "blocked" * config.block_backprop,
        f"into {config.dest_slice}" * bool(config.dest_slice),
    ]
    return [*filter(None, lines)]
