"""`convnet export`."""

from argparse import Namespace

from convnet.commands.common import model_files, name_classes, open_any_model
from convnet.commands.converting import output_path
from convnet.formats.onnx.exporting.model import write_onnx
from convnet.support.errors import concerning
from convnet.support.terminal import say


def run(arguments: Namespace) -> int:
    path, opened = output_path(arguments.output, ".onnx"), open_any_model(arguments)
    network, last = opened.network, opened.network.last_output
    if arguments.layers is None:
        outputs = {layer.name: layer for layer in [*(other for other in network.outputs if other is not last), last]}
    else:
        with concerning(arguments.model):
            outputs = network.layers_named(arguments.layers)
    if last in outputs.values():
        name_classes(arguments, last)
    written = write_onnx(path, opened, outputs, arguments.overwrite, model_files(arguments, opened))
    origin = f", from {opened.weights.origin}" if opened.weights.origin else ""
    say(f"Wrote {', '.join(outputs)} to {' and '.join(map(str, written))}{origin}.")
    return 0
