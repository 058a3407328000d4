"""Implements `convnet import`."""

import re
from argparse import Namespace

from convnet.cli.common import model_source, output_path
from convnet.data.tables.reader import Columns
from convnet.formats.initialization import starts_untrained
from convnet.support.terminal import say, shell_command
from convnet.training import fine_tuning
from convnet.training.importing import ImportResult, import_model


def run(arguments: Namespace) -> None:
    output, columns = arguments.output and output_path(arguments.output, ".pbtxt"), Columns.of(arguments)
    classes = arguments.classes
    if classes and re.fullmatch(r"[+-]?[0-9]{1,20}", classes):
        classes = int(classes)
    result = import_model(model_source(arguments), output, classes, arguments.freeze, columns, arguments.overwrite)
    _show(result, [classes if isinstance(classes, str) else "TRAIN_FOLDER", "VALID_FOLDER", *columns.flags])


def _show(result: ImportResult, data_arguments: list[str]) -> None:
    network = result.network
    output, total = network.last_output, sum(p.size for p in network.parameters if p.is_trainable)
    say(f"Wrote {result.model} and {result.checkpoint}.")
    if untrained := [p for p in network.parameters if p.role == "weight" and starts_untrained(p, network.model)]:
        say(f"A new head, '{output.name}', finds {output.classes:,} classes from '{untrained[0].owner.source}'.")
    if any(layer.config.preprocessing.unknown_scale for layer in network.inputs):
        say("Its preprocessing is not known, so it takes only floats. For images, import it with --mean and --std.")
    learning = f"{fine_tuning.count_trainable(network):,} of {total:,} weights will learn."
    if any(layer.indices for layer in network.inputs) or output.activation == "FRAME_SOFTMAX":
        say(learning)
    elif network.outputs == [output] and output.has_labels:
        say(f"{learning} To fine-tune:", f"  {shell_command(['convnet', 'train', result.model, *data_arguments])}")
    else:
        say("To fine-tune it on images, import it with --classes TRAIN_FOLDER, which gives it one softmax output.")
