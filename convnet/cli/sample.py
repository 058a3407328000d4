"""Implements `convnet sample`."""

import itertools
import sys
from argparse import Namespace

from convnet.inference.opening import ModelSource
from convnet.inference.text_generation import generate_text
from convnet.support.terminal import escape


def run(arguments: Namespace) -> None:
    precision = arguments.precision or "float32"
    source = ModelSource(
        str(arguments.model), arguments.weights, random_weights=arguments.random_weights, precision=precision
    )
    pieces = generate_text(
        source, arguments.length, arguments.prompt, arguments.temperature, arguments.seed, arguments.device
    )
    for text in itertools.chain(pieces, "\n"):
        # A file or a pipe gets the model's text exactly, and a terminal gets its control characters escaped.
        sys.stdout.write(escape(text, keep="\n\t") if sys.stdout.isatty() else text)
        sys.stdout.flush()
