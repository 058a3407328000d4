"""Samples text from a character-level language model."""

from collections.abc import Iterator

import numpy as np

from convnet.data.text.characters import alphabet_of, describe_characters
from convnet.inference.opening import ModelSource
from convnet.inference.stepping import Stepper
from convnet.support.errors import ConvnetError, concerning
from cudamat.runtime.devices import get_device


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
