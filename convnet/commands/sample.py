"""`convnet sample`."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from convnet import runs
from convnet.config import schema
from convnet.config.reader import read_config
from convnet.data.characters import alphabet_of, in_words
from convnet.errors import ConvnetError, concerning
from convnet.inference.stepping import Stepper
from convnet.opening import NOT_MODELS, open_model, set_precision
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    path, prompt = arguments.model, arguments.prompt
    opened = open_model(path, arguments.weights or _folder_of_runs(path))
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
    print(prompt, end="", flush=True)
    for _ in range(arguments.length):
        # The largest of these is a draw from softmax(logits / temperature).
        noisy = stepper.advance(index) + arguments.temperature * generator.gumbel(size=len(written))
        print(character := written[noisy.argmax()], end="", flush=True)
        index = known[character]
    print()
    return 0


def _folder_of_runs(path: Path) -> Path | None:
    """None for a model that names its own weights."""
    if path.suffix.lower() in NOT_MODELS:
        return None
    model = read_config(path, schema.Model)
    if not model.timestamp and (folder := runs.folder_of_runs(model, path)):
        return folder
    if model.timestamp or model.pretrained_model:
        return None
    raise ConvnetError(
        f"'{Path(model.checkpoint_dir)}' has no checkpoint of '{model.name}'; first run `convnet train {path} TEXT`, "
        "or give --weights."
    )
