"""What the subcommands share."""

import os
from argparse import Namespace
from pathlib import Path

from convnet.formats.draft import Imported
from convnet.formats.hub import model as hub
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.idle import idle_settings
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.pbtxt.schema import Config
from convnet.inference.opening import open_model, set_precision, settle_engines
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.terminal import shell_command
from cudamat.runtime.devices import open_in_background


def read_model(arguments: Namespace) -> Config:
    if hub.is_hub_name(str(arguments.model)) or arguments.model.suffix.lower() in (".onnx", ".cfg"):
        command = shell_command(["convnet", "import", arguments.model, "--classes", "FOLDER"])
        raise ConvnetError(f"this needs a .pbtxt; first run `{command}`.")
    model = read_config(arguments.model, schema.Model)
    set_precision(model, arguments.precision)
    settle_engines(model, arguments.model, getattr(arguments, "engine", None), arguments.device)
    return model


def preprocessing_of(arguments: Namespace) -> dict[str, object]:
    """The fields that flags set."""
    names = ["preset", *schema.Preprocessing.DESCRIPTOR.fields_by_name]
    given = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in given.items() if value is not None}


def open_any_model(arguments: Namespace, soon_runs: bool = False) -> Imported:
    """If it `soon_runs`, a GPU is woken meanwhile."""
    if soon_runs:
        open_in_background(arguments.device)
    opened = open_model(
        arguments.model, arguments.weights, arguments.input_size, preprocessing_of(arguments), arguments.random_weights
    )
    set_precision(opened.network.model, getattr(arguments, "precision", None))
    if soon_runs:
        settle_engines(opened.network.model, arguments.model, getattr(arguments, "engine", None), arguments.device)
    return opened


def name_classes(arguments: Namespace, layer: Layer) -> None:
    """Gives the scores of a network from the Hub the names of their classes, if those can be had."""
    if hub.is_hub_name(arguments.model) and len(names := hub.class_names(arguments.model)) == layer.shape.size:
        layer.config.class_name.extend(names)


def model_files(arguments: Namespace, opened: Imported) -> list[str | Path | None]:
    """Returns the files that the model may have been read from, which no output may replace."""
    name, weights = arguments.model, [arguments.weights, opened.weights.origin]
    beside = f"{name}.data", f"{os.path.splitext(name)[0]}.weights"
    return [name, *beside, *weights, *input_paths(opened.network.model)]


def warn_of_idle_settings(config: Config) -> None:
    for sentence in idle_settings(config):
        warn(sentence)
