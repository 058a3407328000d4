"""Rewrites a model of sequences into one that takes a frame at a time, with its states as inputs and outputs."""

import copy

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import FINAL_STATE_TYPES, INITIAL_STATE_TYPES, clear
from convnet.ir.ops.conv import Conv
from convnet.ir.ops.recurrent import Recurrent
from convnet.support.errors import ConvnetError


def single_frame_network(network: Network, output: Layer) -> tuple[Network, dict[str, str]]:
    """Returns a copy whose `output` gives logits, and for each input that takes a state, the output that renews it."""
    model, states, layers = copy.deepcopy(network.model), dict[str, str](), network.behind([output])
    for config in model.layer:
        config.ClearField("image_size_t")
        if config.name == output.name:
            config.ClearField("activation")
    for edge_config in model.edge:  # The edges that the logits do not need may span frames.
        clear(edge_config, "kernel_size_t", "stride_t", "padding_t")
    for edge in (edge for layer in layers for edge in layer.incoming):
        for initial, final, state in zip(INITIAL_STATE_TYPES, FINAL_STATE_TYPES, edge.op.outputs[1:], strict=False):
            before, after = f"{initial} of {edge.name}", f"{final} of {edge.name}"
            model.layer.add(name=before, num_channels=state.shape.channels, image_size_y=1, image_size_x=1)
            model.layer.add(name=after)
            model.edge.add(source=before, dest=edge.config.dest, edge_type=initial)
            model.edge.add(source=edge.config.dest, dest=after, edge_type=final)
            states[before] = after
    return Network(model), states


def check_causal(layer: Layer) -> None:
    """Refuses a layer that cannot be computed one frame at a time."""
    problems = [(edge.label, _why_not_causal(edge)) for edge in layer.incoming]
    if layer.activation.startswith("SOFTMAX") and layer.frames > 1:
        problems.append((layer.label, f"its {layer.activation} spans all frames"))
    if sum(isinstance(edge.op, Recurrent) for edge in layer.incoming) > 1:
        problems.append((layer.label, "it sums several recurrent edges, which would each need a layer"))
    for label, problem in problems:
        if problem:
            raise ConvnetError(f"{label}: {problem}, so the model cannot run one character at a time.")


def _why_not_causal(edge: Edge) -> str | None:
    op = edge.op
    if isinstance(op, Recurrent) and op.directions > 1:
        return "it is bidirectional"
    if edge.carries_state:
        return f"it is the model's own {edge.kind}"
    if not op.is_per_frame:
        return "an FC edge reads all frames at once" if edge.kind == "FC" else "its window spans or skips frames"
    if isinstance(op, Conv) and op.has_bias and op.y.frames > 1 and not op.shares_bias:
        return "without shared_bias it has a bias for each frame"
    return None
