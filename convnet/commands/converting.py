"""What `convnet import` and `convnet export` share."""

from argparse import Namespace
from pathlib import Path

from convnet.errors import ConvnetError
from convnet.importers import hub
from convnet.importers.draft import Imported


def name_classes(arguments: Namespace, opened: Imported) -> None:
    """Gives a network from the Hub the names of its classes, if they can be had."""
    if arguments.model.lower().startswith(hub.PREFIX):
        output, names = opened.network.last_output, hub.class_names(arguments.model)
        if len(names) == output.shape.size:
            output.config.class_name.extend(names)


def output_path(path: Path, suffix: str) -> Path:
    if path.suffix.lower() != suffix:
        raise ConvnetError(f"--output is '{path}'; name a file that ends in {suffix}.")
    return path.expanduser()
