"""Turns the arguments that several subcommands share into the library's types."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from convnet.formats.pbtxt import schema
from convnet.inference.opening import ModelSource
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError


def model_source(arguments: Namespace) -> ModelSource:
    flags = vars(arguments)
    return ModelSource(
        arguments.model,
        arguments.weights,
        arguments.input_size,
        preprocessing_of(arguments),
        arguments.random_weights,
        flags.get("precision"),
        flags.get("engine"),
    )


def preprocessing_of(arguments: Namespace, skipped: str = "") -> dict[str, Any]:
    flags, fields = vars(arguments), ["preset", *schema.Preprocessing.DESCRIPTOR.fields_by_name]
    return {field: flags[field] for field in fields if flags.get(field) is not None and field != skipped}


def ranks_of(arguments: Namespace) -> Ranks:
    """Returns the ranks that run the command."""
    return getattr(arguments, "ranks", SINGLE_PROCESS)


def output_path(path: Path, suffix: str) -> Path:
    if path.suffix.lower() != suffix:
        raise ConvnetError(f"--output is '{path}'; name a file that ends in {suffix}.")
    return path.expanduser()
