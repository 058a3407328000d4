"""What `convnet import` and `convnet export` share."""

import os
from argparse import Namespace
from collections.abc import Iterable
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


def spare_inputs(outputs: Iterable[Path], arguments: Namespace, opened: Imported) -> None:
    model = opened.network.model
    inputs = [arguments.model, f"{arguments.model}.data", opened.weights.origin, getattr(arguments, "classes", None)]
    inputs += [owner.pretrained_model for owner in (model, *model.edge)]
    paths = [path for name in set(inputs) if name and os.path.exists(path := os.path.expanduser(name))]
    for output in outputs:
        if output.exists() and any(map(output.samefile, paths)):
            raise ConvnetError(f"the output {output} is also an input, and would be lost; choose another --output.")


def output_path(path: Path, suffix: str) -> Path:
    if path.suffix.lower() != suffix:
        raise ConvnetError(f"--output is '{path}'; name a file that ends in {suffix}.")
    return path.expanduser()
