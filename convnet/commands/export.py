"""`convnet export`."""

from argparse import Namespace

from convnet.commands.common import name_classes, open_any_model, spare_inputs
from convnet.commands.converting import output_path
from convnet.errors import concerning
from convnet.exporting.model import side_file, write_onnx


def run(arguments: Namespace) -> int:
    path, opened = output_path(arguments.output, ".onnx"), open_any_model(arguments)
    spare_inputs([path, side_file(path)], arguments, opened)
    network, last = opened.network, opened.network.last_output
    if arguments.layers is None:
        outputs = {layer.name: layer for layer in [*(other for other in network.outputs if other is not last), last]}
    else:
        with concerning(arguments.model):
            outputs = network.layers_named(arguments.layers)
    if last in outputs.values():
        name_classes(arguments, last)
    written = write_onnx(path, opened, outputs)
    origin = f", from {opened.weights.origin}" if opened.weights.origin else ""
    print(f"Wrote {', '.join(outputs)} to {' and '.join(map(str, written))}{origin}.")
    return 0
