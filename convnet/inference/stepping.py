"""Runs a network over a sequence one frame at a time, carrying its recurrent states."""

import copy

import numpy as np

from convnet.data.batches import Batches
from convnet.formats.pbtxt.edges.base import Edge
from convnet.formats.pbtxt.edges.recurrent import Carrier, Recurrent
from convnet.formats.pbtxt.edges.weighted import FullyConnected, Weighted
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import precision_on
from convnet.formats.pbtxt.schema import INITIALS
from convnet.formats.pbtxt.writer import set_from
from convnet.inference.compiler import Inference
from convnet.inference.slots import Slots
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import Source
from cudamat.runtime.memory import Device


class Stepper(Batches):
    """From the indices of the one_hot input `reader` to the logits of the FRAME_SOFTMAX layer `writer`."""

    batch_size = 1

    def __init__(self, network: Network, weights: Weights, device: Device) -> None:
        self.reader, self.writer = _ends_of(network)
        self._network, states = _one_frame(network, self.writer)
        self._slots = {name: Slots(device, self._network.layers[name], 1) for name in (self.reader.name, *states)}
        self._states, self.step = [self._slots[name] for name in states], self._slots[self.reader.name].step
        wanted = [self._network.layers[name] for name in (self.writer.name, *states.values())]
        self._inference = Inference(self._network, weights, wanted, self, precision_on(device, network.model))

    def source(self, layer: Layer) -> Source:
        return self._slots[self._network.data_owner(layer).name].source(layer)

    def advance(self, index: int) -> np.ndarray:
        """The logits after one more frame."""
        self._slots[self.reader.name].fill(np.array([[index]], np.float32))
        self._inference.program()
        logits, *states = self._inference.download(1)
        for slots, state in zip(self._states, states, strict=True):
            slots.fill(state.reshape(1, -1))
        return logits.ravel()


def _ends_of(network: Network) -> tuple[Layer, Layer]:
    writers = [layer for layer in (network.last_output, *network.outputs) if layer.activation == "FRAME_SOFTMAX"]
    if not writers:
        raise ConvnetError("it has no output with 'activation: FRAME_SOFTMAX', so it is no model of characters.")
    for layer in network.behind(writers[:1]):
        _check_causal(layer)
    reader, *others = map(network.data_owner, inputs := network.inputs_behind(writers[:1]))
    if odd := [layer for layer in inputs if not layer.config.one_hot] + [o for o in others if o is not reader]:
        raise ConvnetError(f"{odd[0].label} needs data besides the characters; only a lone one_hot input can be fed.")
    return reader, writers[0]


def _check_causal(layer: Layer) -> None:
    problems = [(edge.label, _why_not_causal(edge)) for edge in layer.incoming]
    if layer.activation.startswith("SOFTMAX") and layer.frames > 1:
        problems.append((layer.label, f"its {layer.activation} spans all frames"))
    if sum(isinstance(edge, Recurrent) for edge in layer.incoming) > 1:
        problems.append((layer.label, "it sums several recurrent edges, which would each need a layer"))
    for label, problem in problems:
        if problem:
            raise ConvnetError(f"{label}: {problem}, so the model cannot run one character at a time.")


def _why_not_causal(edge: Edge) -> str | None:
    if isinstance(edge, Recurrent):
        return "it is bidirectional" if edge.config.bidirectional else None
    if isinstance(edge, Carrier):
        return f"it is the model's own {edge.type_name}"
    if isinstance(edge, FullyConnected) and edge.source_frames > 1:
        return "an FC edge reads all frames at once"
    if not edge.is_by_frame:
        return "its window spans or skips frames"
    if isinstance(edge, Weighted) and edge.bias and edge.frames > 1 and not edge.shares_bias():
        return "without shared_bias it has a bias for each frame"
    return None


def _one_frame(network: Network, writer: Layer) -> tuple[Network, dict[str, str]]:
    """A copy that gives logits. With it come the names of its inputs for states, and of the outputs that renew them."""
    model, states, layers = copy.deepcopy(network.model), dict[str, str](), network.behind([writer])
    for config in model.layer:
        config.ClearField("image_size_t")
        if config.name == writer.name:
            config.ClearField("activation")
    for config in model.edge:  # those that the logits do not need may span frames
        set_from(config, dict.fromkeys(("kernel_size_t", "stride_t", "padding_t")))
    for edge in (edge for layer in layers for edge in layer.incoming if isinstance(edge, Recurrent)):
        for initial, final in zip(INITIALS, edge.finals, strict=False):
            before, after = f"{initial} of {edge.name}", f"{final} of {edge.name}"
            model.layer.add(name=before, num_channels=edge.state_channels, image_size_y=1, image_size_x=1)
            model.layer.add(name=after)
            model.edge.add(source=before, dest=edge.config.dest, edge_type=initial)
            model.edge.add(source=edge.config.dest, dest=after, edge_type=final)
            states[before] = after
    return Network(model), states
