"""`convnet sample`."""

import sys
from argparse import Namespace

import numpy as np

from convnet.data.text.characters import alphabet_of, in_words
from convnet.inference.opening import open_model, set_precision
from convnet.inference.stepping import Stepper
from convnet.support.errors import ConvnetError, concerning
from convnet.support.terminal import escape
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    path, prompt = arguments.model, arguments.prompt
    opened = open_model(path, arguments.weights, random_weights=arguments.random_weights)
    set_precision(opened.network.model, arguments.precision or "float32")
    with concerning(path):
        stepper = Stepper(opened.network, opened.weights, get_device(arguments.device))
        known, written = alphabet_of(stepper.reader), [*alphabet_of(stepper.writer)]
        if unread := [character for character in written if character not in known]:
            raise ConvnetError(f"{stepper.reader.label} lacks {in_words(unread)}, which {stepper.writer.label} writes.")
    if unknown := [character for character in dict.fromkeys(prompt) if character not in known]:
        raise ConvnetError(
            f"the prompt has characters that are not in the model's alphabet: {in_words(unknown)}; leave them out."
        )
    *before, index = [known[character] for character in prompt] or [known.get("\n", -1)]
    for earlier in before:
        stepper.advance(earlier)
    generator = np.random.default_rng(arguments.seed)
    _show(prompt)
    for _ in range(arguments.length):
        # The largest of these is a draw from softmax(logits / temperature).
        noisy = stepper.advance(index) + arguments.temperature * generator.gumbel(size=len(written))
        _show(character := written[noisy.argmax()])
        index = known[character]
    _show("\n")
    return 0


def _show(text: str) -> None:
    """A file or a pipe gets the model's text exactly, and a terminal gets its control characters escaped."""
    sys.stdout.write(escape(text, keep="\n\t") if sys.stdout.isatty() else text)
    sys.stdout.flush()
