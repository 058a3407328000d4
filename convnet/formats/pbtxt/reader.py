"""Reads model, data and feature files, as people save them."""

import math
import os
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from convnet.formats.pbtxt import limits, schema
from convnet.formats.pbtxt.parser import INPUT_PATHS, KINDS, OUTPUT_PATHS, parse_file
from convnet.formats.pbtxt.schema import Config
from convnet.formats.pbtxt.subnets import expand_subnets
from convnet.support.errors import ConvnetError, concerning


def read_config(path: str | Path, kind: Any) -> Config:
    """The message of class `kind` in a text file, checked, with its paths found and its subnets expanded."""
    config = parse_file(path := Path(path), kind)
    with concerning(path):
        complete(config, path)
    return config


def complete(config: Config, path: Path) -> None:
    """Does to a message what `read_config` would, had it been parsed from `path`."""
    _check_and_find_paths(config, path)
    if config.DESCRIPTOR.name == "Model":
        expand_subnets(config, path, _read_subnet)


def home_of(model: Config, path: Path) -> Path | None:
    """Returns the folder that the relative paths of a run's saved model start from: its own, less `checkpoint_dir`."""
    own, folder = Path(model.checkpoint_dir), Path(os.path.abspath(path.parent))
    home = Path(*folder.parts[: len(folder.parts) - len(own.parts)])
    return home if model.timestamp and not own.is_absolute() and home / own == folder else None


def input_paths(config: Config) -> list[str]:
    return [value for _, _, field, value in schema.set_fields(config) if field.name in INPUT_PATHS]


def _read_subnet(path: Path) -> Config:
    model = parse_file(path, schema.Model)
    with concerning(path):
        _check_and_find_paths(model, path)
    return model


def _check_and_find_paths(config: Config, path: Path) -> None:
    limits.check_config(config)
    home = home_of(config, path) if config.DESCRIPTOR.name == "Model" else None
    if missing := config.FindInitializationErrors():
        subject = KINDS[config.DESCRIPTOR.name]
        for place, message, _, _ in schema.set_fields(config):
            if place and message.DESCRIPTOR.name != "DatasetConfig" and not message.IsInitialized():
                subject, missing = f"{place}it", message.FindInitializationErrors()
                break
        raise ConvnetError(f"{subject} needs these fields; add them: {', '.join(missing[:8])}.")
    for place, message, field, value in schema.set_fields(config):
        for item in [value] if isinstance(value, str | int | float | Message) else value:
            if isinstance(item, float) and not math.isfinite(item):
                raise ConvnetError(f"{place}{field.name} is {item}; give a number within float32's range.")
            if isinstance(item, str) and "\0" in item and field.name != "class_name":
                raise ConvnetError(f"{place}{field.name} holds a null character; remove it.")
        if field.name in INPUT_PATHS and value:
            anchor = path.parent if message is config and field.name == "pretrained_model" else None
            with concerning(f"{place}{field.name}"):
                setattr(message, field.name, _find(value, path.parent, home or anchor))
        elif field.name in OUTPUT_PATHS:
            setattr(message, field.name, _spellings(value)[-1] if not os.path.exists(value) else value)


def _spellings(name: str) -> list[str]:
    """A path as it is written, and with the backslashes of Windows as slashes."""
    return [os.path.expanduser(spelling) for spelling in (name, name.replace("\\", "/"))]


def _find(name: str, folder: Path, anchor: Path | None) -> str:
    """Returns the file that a path names from the `anchor`, or else from the working directory or `folder`.

    One that is missing, as a boundary_file may be until it is written, goes where its own folder is.
    """
    spellings = _spellings(name)
    beside = [str(folder / spelling) for spelling in spellings]
    here, there = (next(filter(os.path.exists, paths), None) for paths in (spellings, beside))
    for anchored in (str(anchor / spelling) for spelling in spellings) if anchor else ():
        if os.path.exists(anchored):
            return here if here and os.path.samefile(here, anchored) else anchored
    if here and there and not os.path.samefile(here, there):
        raise ConvnetError(
            f"'{name}' names both {os.path.abspath(there)}, beside this file, and {os.path.abspath(here)}, in the "
            f"working directory. Run the command in '{folder}', or write the full path."
        )
    placed = (path for path in (spellings[-1], beside[-1]) if os.path.isdir(os.path.dirname(path) or "."))
    return here or there or next(placed, spellings[-1])
