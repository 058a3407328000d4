"""Runs a network over a sequence one frame at a time, carrying its recurrent states."""

import numpy as np

from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import precision_on
from convnet.formats.pbtxt.single_frame import check_causal, single_frame_network
from convnet.inference.compiler import Inference
from convnet.inference.slots import Slots
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import Source
from cudamat.runtime.memory import Device


class Stepper(Batches):
    """Computes the logits of the FRAME_SOFTMAX layer `writer` from the indices of the one_hot input `reader`."""

    batch_size = 1

    def __init__(self, network: Network, weights: Weights, device: Device) -> None:
        self.reader, self.writer = _ends_of(network)
        self._network, states = single_frame_network(network, self.writer)
        self._slots = {name: Slots(device, self._network.layers[name], 1) for name in (self.reader.name, *states)}
        self._states, self.step = [self._slots[name] for name in states], self._slots[self.reader.name].step
        wanted = [self._network.layers[name] for name in (self.writer.name, *states.values())]
        self._inference = Inference(self._network, weights, wanted, self, precision_on(device, network.model))

    def source(self, layer: Layer) -> Source:
        return self._slots[self._network.data_owner(layer).name].source(layer)

    def advance(self, index: int) -> np.ndarray:
        """Returns the logits after one more frame."""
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
        check_causal(layer)
    reader, *others = map(network.data_owner, inputs := network.inputs_behind(writers[:1]))
    if odd := [layer for layer in inputs if not layer.config.one_hot] + [o for o in others if o is not reader]:
        raise ConvnetError(f"{odd[0].label} needs data besides the characters; only a lone one_hot input can be fed.")
    return reader, writers[0]
