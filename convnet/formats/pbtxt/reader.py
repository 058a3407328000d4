"""Reads model, data and feature configs: validates them, resolves their paths and expands their subnets."""

import math
import os
from pathlib import Path

from google.protobuf.message import Message

from convnet.formats.pbtxt import limits, schema
from convnet.formats.pbtxt.parser import CONFIG_KINDS, INPUT_PATHS, OUTPUT_PATHS, MessageT, parse_file
from convnet.formats.pbtxt.subnets import expand_subnets
from convnet.support.errors import ConvnetError, concerning

_OP_MESSAGES = {schema.Edge.DESCRIPTOR.fields_by_name[name].message_type for name in schema.OP_FIELDS}


def read_config(path: str | Path, kind: type[MessageT]) -> MessageT:
    """Returns the validated message of class `kind` in a file, with paths resolved and subnets expanded."""
    config = parse_file(path := Path(path), kind)
    with concerning(path):
        complete(config, path)
    return config


def complete(config: Message, path: Path) -> None:
    """Validates, resolves and expands a message as `read_config` would if it had been parsed from `path`."""
    _validate_and_resolve(config, path)
    if isinstance(config, schema.Model):
        expand_subnets(config, path, _read_subnet)


def run_base_folder(model: schema.Model, path: Path) -> Path | None:
    """Returns the folder that a saved run's relative paths start from: the file's folder, less `checkpoint_dir`."""
    checkpoint_dir, folder = Path(model.checkpoint_dir), Path(os.path.abspath(path.parent))
    home = Path(*folder.parts[: len(folder.parts) - len(checkpoint_dir.parts)])
    return home if model.timestamp and not checkpoint_dir.is_absolute() and home / checkpoint_dir == folder else None


def input_paths(config: Message) -> list[str]:
    """Returns the paths of all input files that a config names."""
    return [value for _, _, field, value in schema.set_fields(config) if field.name in INPUT_PATHS]


def _read_subnet(path: Path) -> schema.Model:
    model = parse_file(path, schema.Model)
    with concerning(path):
        _validate_and_resolve(model, path)
    return model


def _validate_and_resolve(config: Message, path: Path) -> None:
    limits.check_config(config)
    home = run_base_folder(config, path) if isinstance(config, schema.Model) else None
    if missing := config.FindInitializationErrors():  # type: ignore[attr-defined]  # Message's stub lacks it.
        subject = CONFIG_KINDS[config.DESCRIPTOR.name]
        for place, message, _, _ in schema.set_fields(config):
            if place and message.DESCRIPTOR.name != "DatasetConfig" and not message.IsInitialized():
                subject, missing = f"{place}it", message.FindInitializationErrors()
                break
        raise ConvnetError(f"{subject} needs these fields; add them: {', '.join(missing[:8])}.")
    for place, message, field, value in schema.set_fields(config):
        # An op's scalar attribute may be a bound or a fill value, so the op checks its range.
        may_be_infinite = message.DESCRIPTOR in _OP_MESSAGES and isinstance(value, float)
        for item in [value] if isinstance(value, str | int | float | Message) else value:
            if isinstance(item, float) and not (math.isfinite(item) or (math.isinf(item) and may_be_infinite)):
                raise ConvnetError(f"{place}{field.name} is {item}; give a number within float32's range.")
            if isinstance(item, str) and "\0" in item and field.name != "class_name":
                raise ConvnetError(f"{place}{field.name} holds a null character; remove it.")
        if field.name in INPUT_PATHS and value:
            anchor = path.parent if message is config and field.name == "pretrained_model" else None
            with concerning(f"{place}{field.name}"):
                setattr(message, field.name, _resolve_path(value, path.parent, home or anchor))
        elif field.name in OUTPUT_PATHS:
            setattr(message, field.name, _spellings(value)[-1] if not os.path.exists(value) else value)


def _spellings(name: str) -> list[str]:
    """Returns a path as it is written, and with Windows backslashes turned into slashes."""
    return [os.path.expanduser(spelling) for spelling in (name, name.replace("\\", "/"))]


def _resolve_path(name: str, folder: Path, anchor: Path | None) -> str:
    """Returns the file that a path names from the `anchor`, or else from the working directory or `folder`.

    A missing file, such as a boundary_file that is not written yet, resolves to wherever its parent folder exists.
    """
    spellings = _spellings(name)
    beside = [str(folder / spelling) for spelling in spellings]
    from_cwd, from_folder = (next(filter(os.path.exists, paths), None) for paths in (spellings, beside))
    for anchored in (str(anchor / spelling) for spelling in spellings) if anchor else ():
        if os.path.exists(anchored):
            return from_cwd if from_cwd and os.path.samefile(from_cwd, anchored) else anchored
    if from_cwd and from_folder and not os.path.samefile(from_cwd, from_folder):
        raise ConvnetError(
            f"'{name}' names both {os.path.abspath(from_folder)}, beside this file, and {os.path.abspath(from_cwd)}, "
            f"in the working directory. Run the command in '{folder}', or write the full path."
        )
    creatable = (path for path in (spellings[-1], beside[-1]) if os.path.isdir(os.path.dirname(path) or "."))
    return from_cwd or from_folder or next(creatable, spellings[-1])
