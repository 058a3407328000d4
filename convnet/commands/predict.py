"""`convnet predict`."""

import json
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from convnet.commands.common import name_classes, open_any_model
from convnet.commands.on_photos import results_for
from convnet.data.images.listing import find_photos
from convnet.data.tables.class_names import read_class_names
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt.heads import is_regression
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.inference.runner import Request, mean_of_views
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.terminal import say


def run(arguments: Namespace) -> int:
    paths, opened = find_photos(arguments.inputs, Columns.of(arguments)), open_any_model(arguments, soon_runs=True)
    output = _scores_layer(opened.network, arguments.layer)
    names = _names(arguments, output)
    are_values = _gives_values(opened.network, output, names)
    are_logits = not are_values and _gives_logits(opened.network, output)
    request = Request((output,), ten_crop=arguments.ten_crop)
    with results_for(arguments, opened, request, paths) as batches:
        for batch, arrays in batches:
            if not arrays:
                continue
            scores = arrays[0].reshape(len(arrays[0]), -1)
            rows = mean_of_views(_softmax(scores) if are_logits else scores, request)
            for path, row in zip(batch.paths, rows, strict=True):
                if are_values:
                    _show_values(path, row, names, arguments.json)
                else:
                    _show_classes(path, row, np.argsort(-row, kind="stable")[: arguments.top], names, arguments.json)
    return 0


def _scores_layer(network: Network, name: str | None) -> Layer:
    layer = network.last_output if name is None else network.layer(name)
    if name is None and network.outputs[1:]:
        others = ", ".join(f"'{other.name}'" for other in network.outputs if other is not layer)
        warn(f"the classes are taken from the output '{layer.name}'; --layer can name another, such as {others}.")
    if layer.shape[:2] != (1, 1) and (_gives_logits(network, layer) or _gives_values(network, layer)):
        raise ConvnetError(f"{layer.label} is a map of {layer.shape}, not a score for each class; use `extract`.")
    return layer


def _names(arguments: Namespace, output: Layer) -> Sequence[str]:
    """Returns a name for each of the layer's units, or none."""
    if arguments.class_names:
        return read_class_names(arguments.class_names, output.shape.size)
    name_classes(arguments, output)
    return output.config.class_name


def _gives_values(network: Network, layer: Layer, names: Sequence[str] = ()) -> bool:
    """Returns whether the layer is or feeds only a regression, or is a lone number that nothing marks as a logit."""
    if all(is_regression(output) for output in network.outputs if layer in network.behind([output])):
        return True
    is_lone = layer.shape.size == 1 and layer.is_output and _gives_logits(network, layer)
    return is_lone and not (names or layer.config.HasField("loss_function"))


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


def _show_classes(path: str, chances: np.ndarray, best: np.ndarray, names: Sequence[str], as_json: bool) -> None:
    rows = [(int(at), names[at] if names else f"class {at}", float(chances[at])) for at in best]
    if as_json:
        classes = [{"index": at, "name": name, "probability": round(chance, 6)} for at, name, chance in rows]
        say(json.dumps({"file": path, "classes": classes}))
    else:
        say(path, *(f"  {chance:6.1%}  {name}" for _, name, chance in rows))


def _show_values(path: str, values: np.ndarray, names: Sequence[str], as_json: bool) -> None:
    """Prints all of them, in the order of the units."""
    if as_json:
        shortest = [float(str(value)) for value in values]
        say(json.dumps({"file": path, "values": shortest} | ({"names": list(names)} if names else {})))
    else:
        labels = names or [f"value {at}" for at in range(len(values))]
        say(path, *(f"  {value:12.6g}  {label}" for value, label in zip(values, labels, strict=True)))
