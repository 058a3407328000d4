"""Samples text from a character-level language model, which runs one frame at a time, carrying its recurrent states."""

from collections.abc import Iterator

import numpy as np

from convnet.data.batches import Batches
from convnet.data.text.rows import alphabet_of, describe_characters
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import precision_on
from convnet.formats.pbtxt.single_frame import check_causal, single_frame_network
from convnet.inference.compiler import Inference
from convnet.inference.opening import ModelSource
from convnet.inference.slots import Slots
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning
from cudamat.ops.batches import Source
from cudamat.runtime.devices import get_device
from cudamat.runtime.memory import Device


def generate_text(
    source: ModelSource,
    length: int,
    prompt: str = "",
    temperature: float = 1.0,
    seed: int | None = None,
    device: str | None = None,
) -> Iterator[str]:
    """Yields the prompt once the model has read it, and then `length` sampled characters, one at a time."""
    opened = source.open()
    with concerning(source.name):
        stepper = Stepper(opened.network, opened.weights, get_device(device))
        known, written = alphabet_of(stepper.reader), [*alphabet_of(stepper.writer)]
        if unread := [character for character in written if character not in known]:
            raise ConvnetError(
                f"{stepper.reader.label} lacks {describe_characters(unread)}, which {stepper.writer.label} writes."
            )
    if unknown := [character for character in dict.fromkeys(prompt) if character not in known]:
        raise ConvnetError(
            f"the prompt has characters that are not in the model's alphabet: {describe_characters(unknown)}; "
            "leave them out."
        )
    *before, index = [known[character] for character in prompt] or [known.get("\n", -1)]
    for earlier in before:
        stepper.advance(earlier)
    generator = np.random.default_rng(seed)
    yield prompt
    for _ in range(length):
        # By the Gumbel-max trick, the largest of these is a draw from softmax(logits / temperature).
        noisy = stepper.advance(index) + temperature * generator.gumbel(size=len(written))
        yield (character := written[noisy.argmax()])
        index = known[character]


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
