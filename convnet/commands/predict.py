"""`convnet predict`."""

import json
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from convnet.commands.common import name_classes, open_any_model
from convnet.commands.on_photos import results_for
from convnet.errors import ConvnetError
from convnet.inference.runner import Request, mean_of_views
from convnet.layer import Layer
from convnet.network import Network
from convnet.notices import warn
from convnet.photos.listing import find_photos
from convnet.terminal import say
from convnet.text import numbered_lines


def run(arguments: Namespace) -> int:
    paths, opened = find_photos(arguments.inputs), open_any_model(arguments, soon_runs=True)
    output = _scores_layer(opened.network, arguments.layer)
    names, are_logits = _class_names(arguments, output), _gives_logits(opened.network, output)
    request = Request((output,), ten_crop=arguments.ten_crop)
    with results_for(arguments, opened, request, paths) as batches:
        for batch, arrays in batches:
            if not arrays:
                continue
            scores = arrays[0].reshape(len(arrays[0]), -1)
            chances = mean_of_views(_softmax(scores) if are_logits else scores, request)
            for path, row in zip(batch.paths, chances, strict=True):
                _show(path, row, np.argsort(-row, kind="stable")[: arguments.top], names, arguments.json)
    return 0


def _scores_layer(network: Network, name: str | None) -> Layer:
    layer = network.last_output if name is None else network.layer(name)
    if name is None and network.outputs[1:]:
        others = ", ".join(f"'{other.name}'" for other in network.outputs if other is not layer)
        warn(f"the classes are taken from the output '{layer.name}'; --layer can name another, such as {others}.")
    if layer.shape[:2] != (1, 1) and _gives_logits(network, layer):
        raise ConvnetError(f"{layer.label} is a map of {layer.shape}, not a score for each class; use `extract`.")
    return layer


def _class_names(arguments: Namespace, output: Layer) -> Sequence[str]:
    count = output.shape.size
    if arguments.class_names:
        names = [line for _, line in numbered_lines(arguments.class_names)]
        if len(names) != count:
            raise ConvnetError(
                f"{arguments.class_names} has {len(names):,} names, but the network has {count:,} classes; "
                "give a line for each."
            )
        return names
    name_classes(arguments, output)
    return output.config.class_name or [f"class {number}" for number in range(count)]


def _gives_logits(network: Network, output: Layer) -> bool:
    """Unless a softmax or a logistic comes after the last weights."""
    layer = output
    while not layer.activation.startswith(("SOFTMAX", "LOGISTIC")):
        if layer.is_input or any(edge.used_parameters for edge in layer.incoming):
            return True
        layer = network.layers[layer.incoming[0].config.source]
    return False


def _softmax(scores: np.ndarray) -> np.ndarray:
    """A lone score is a logistic's."""
    if scores.shape[1] == 1:
        return 0.5 + np.tanh(scores / 2) / 2
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _show(path: str, chances: np.ndarray, best: np.ndarray, names: Sequence[str], as_json: bool) -> None:
    if as_json:
        classes = [{"index": int(at), "name": names[at], "probability": round(float(chances[at]), 6)} for at in best]
        say(json.dumps({"file": path, "classes": classes}))
    else:
        lines = (f"  {chances[at]:6.1%}  {names[at]}" for at in best)
        say(path, *lines)
