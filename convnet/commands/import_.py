"""`convnet import`."""

import os
import re
from argparse import Namespace
from pathlib import Path

from convnet.commands.common import model_files, name_classes, open_any_model
from convnet.commands.converting import output_path
from convnet.data.images.listing import find_labelled
from convnet.data.images.preprocessing import cut_for
from convnet.data.tables.reader import Columns
from convnet.formats import checkpoint
from convnet.formats.draft import Imported, plain_name
from convnet.formats.initialization import starts_untrained
from convnet.formats.pbtxt.freezing import freeze
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.preprocessing import is_image, mark_unknown, states_scale, statistics_for, takes_images
from convnet.formats.pbtxt.writer import model_text, set_from
from convnet.inference.input_preprocessing import knows_scale, require_scale
from convnet.ir.weights import Weights
from convnet.support.atomic import writing_hdf5
from convnet.support.errors import ConvnetError, concerning
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.terminal import say, shell_command
from convnet.training import fine_tuning

MOST_CLASSES = 1_000_000


def run(arguments: Namespace) -> int:
    named = arguments.output and output_path(arguments.output, ".pbtxt")
    classes = None if arguments.classes is None else _classes(arguments.classes, Columns.of(arguments))
    opened = open_any_model(arguments)
    path = named or Path(f"{plain_name(opened.network.model.name)}.pbtxt")
    paths = path, path.with_suffix(".h5")
    guard = OverwriteGuard("import", paths, arguments.overwrite, [*model_files(arguments, opened), arguments.classes])
    with concerning(arguments.model):
        network = _prepare(arguments, opened, classes, paths[1])
    _write(network, opened.weights, f"Imported from {arguments.model}", guard)
    photos = arguments.classes if classes and classes[1] else "TRAIN_FOLDER"
    _report(network, [photos, "VALID_FOLDER", *Columns.of(arguments).flags], *paths)
    return 0


def _classes(text: str, columns: Columns) -> tuple[int, list[str]]:
    """Their number, and any names."""
    if re.fullmatch(r"[+-]?[0-9]{1,20}", text):
        count, names = int(text), []
    else:
        with concerning("--classes"):
            count = len(names := find_labelled(os.path.expanduser(text), columns).classes)
    if not 2 <= count <= MOST_CLASSES:
        raise ConvnetError(f"--classes {text}: a head needs from 2 to {MOST_CLASSES:,} classes, not {count:,}.")
    return count, names


def _prepare(arguments: Namespace, opened: Imported, classes: tuple[int, list[str]] | None, weights: Path) -> Network:
    for layer in opened.network.inputs:
        if classes and classes[1]:  # it is to be trained on images
            require_scale(opened, layer)
        elif classes and is_image(layer) and not knows_scale(opened, layer):
            mark_unknown(layer)
        if states_scale(layer):  # the flags may be wrong
            statistics_for(layer, layer.config.preprocessing)
            if takes_images(layer):
                cut_for(layer, layer.config.preprocessing)
    if not classes:
        name_classes(arguments, opened.network.last_output)
    network = fine_tuning.with_recipe(opened.network, opened.weights, plain_name(weights.stem), _reference_to(weights))
    if classes:
        network = fine_tuning.with_new_head(network, *classes)
        set_from(network.model, {"precision": "BFLOAT16"})
    if arguments.freeze is not None:
        frozen = fine_tuning.frozen_layers(network, arguments.freeze)
        freeze(network.model, {layer.name for layer in frozen})
        if not fine_tuning.learning_weights(network):
            raise ConvnetError(f"--freeze {arguments.freeze} leaves nothing to learn; name an earlier layer.")
    return network


def _reference_to(weights: Path) -> str:
    """Its name alone, so that both files can be moved."""
    return f"./{weights.name}" if weights.name.startswith("~") else weights.name


def _write(network: Network, source: Weights, comment: str, guard: OverwriteGuard) -> None:
    kept = {parameter.name for parameter in network.parameters if not starts_untrained(parameter, network.model)}
    weights = Weights([parameter for parameter in source.parameters if parameter.name in kept])
    weights.update(source)
    with guard.replacing() as (text, raw):
        text.write(model_text(network.model, comment).encode(errors="replace"))
        with writing_hdf5(raw) as file:
            checkpoint.write_weights(file, weights)


def _report(network: Network, data: list[str], model_path: Path, weights_path: Path) -> None:
    output, total = network.last_output, sum(p.size for p in network.parameters if not p.is_statistic)
    say(f"Wrote {model_path} and {weights_path}.")
    if fresh := [p for p in network.parameters if p.role == "weight" and starts_untrained(p, network.model)]:
        say(f"A new head, '{output.name}', finds {output.classes:,} classes from '{fresh[0].owner.source}'.")
    if any(layer.config.preprocessing.unknown_scale for layer in network.inputs):
        say("Its preprocessing is not known, so it takes only floats. For images, import it with --mean and --std.")
    learning = f"{fine_tuning.learning_weights(network):,} of {total:,} weights will learn."
    if any(layer.indices for layer in network.inputs) or output.activation == "FRAME_SOFTMAX":
        say(learning)
    elif network.outputs == [output] and output.has_labels:
        say(f"{learning} To fine-tune:")
        say(f"  {shell_command(['convnet', 'train', str(model_path), *data])}")
    else:
        say("To fine-tune it on photos, import it with --classes TRAIN_FOLDER, which gives it one softmax output.")
