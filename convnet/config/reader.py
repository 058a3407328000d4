"""Reads model, data and feature files, as people save them."""

import math
import os
import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from convnet.config import schema
from convnet.config.schema import Config
from convnet.errors import ConvnetError, concerning, suggestion
from convnet.text import decode, read_bytes

MOST_BYTES = 16 << 20
INPUT_PATHS = (
    *("file_pattern", "mean_file", "bbox_file", "boundary_file"),
    *("pretrained_model", "shared_prior_file", "model_file", "parameters_file"),
)
OUTPUT_PATHS = ("checkpoint_dir", "output_file")
KINDS = {
    "Model": "a model",
    "DatasetConfig": "a data config",
    "FeatureExtractorConfig": "a feature config",
    "Layer": "a layer",
}

_FIELDS = [field for message in schema.FILE.message_types_by_name.values() for field in message.fields]
_CASE_OF_VALUE = {
    f.name: str.upper if f.enum_type else str.lower for f in _FIELDS if f.enum_type or f.type == f.TYPE_BOOL
}
# Strings and comments are matched too, so that nothing inside them is taken for a field or a space.
_TOKEN = re.compile(
    r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*|\b(\w+)(\s*:\s*)([A-Za-z]\w*)|([^\S\n]|[\u200b\ufeff])"""
)


def read_config(path: str | Path, kind: Any) -> Config:
    """The message of class `kind` in a text file, checked, with its paths found."""
    path = Path(path)
    config = kind()
    text = _TOKEN.sub(_standard_spelling, _read_text(path))
    try:
        text_format.Parse(text, config)
    except text_format.ParseError as error:
        line = error.GetLine() or text.rstrip().count("\n") + 1
        raise ConvnetError(f"{path}, line {line}: {_explain(error, kind)}") from None
    with concerning(path):
        if missing := config.FindInitializationErrors():
            raise ConvnetError(f"{KINDS[kind.DESCRIPTOR.name]} needs these fields; add them: {', '.join(missing[:8])}.")
        for place, message, field, value in schema.set_fields(config):
            if isinstance(value, float) and not math.isfinite(value):
                raise ConvnetError(f"{place}{field.name} is {value}; give a number within float32's range.")
            if isinstance(value, str) and "\0" in value:
                raise ConvnetError(f"{place}{field.name} holds a null character; write paths with / instead of \\.")
            if field.name in INPUT_PATHS and value:
                is_models_own = message is config and field.name == "pretrained_model"
                setattr(message, field.name, _find(os.path.expanduser(value), path.parent, is_models_own))
            elif field.name in OUTPUT_PATHS:
                setattr(message, field.name, os.path.expanduser(value))
    return config


def input_paths(config: Config) -> list[str]:
    return [value for _, _, field, value in schema.set_fields(config) if field.name in INPUT_PATHS]


def _read_text(path: Path) -> str:
    data = read_bytes(path, MOST_BYTES + 1)
    if data.startswith(b"\x89HDF") or len(data) > MOST_BYTES:
        raise ConvnetError(f"{path} is HDF5, or over {MOST_BYTES >> 20} MiB; a .pbtxt file is expected here.")
    text = decode(data)
    for token in re.finditer(r""""(?:[^"\\\n]|\\.)*"|#.*|\ufffd""", text):
        if "\ufffd" in token[0] and not token[0].startswith("#"):  # a comment may be in any encoding
            raise ConvnetError(
                f"{path}, line {text.count(chr(10), 0, token.start()) + 1}: this is not UTF-8; save it as such."
            )
    return text


def _standard_spelling(token: re.Match[str]) -> str:
    field, colon, value, space = token.groups()
    if space:
        return " "
    return field + colon + _CASE_OF_VALUE[field](value) if field in _CASE_OF_VALUE else token[0]


def _explain(error: text_format.ParseError, kind: Any) -> str:
    """The parser's message without its position and its copy of the line, and with the nearest valid name."""
    message = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
    if unknown := re.search(r'Message type "([\w.]+)" has no field named "(.*)"', message):
        owner = schema.POOL.FindMessageTypeByName(unknown[1])
        if unknown[2][:1].isdecimal():
            return f"'{unknown[2]}' follows no field's name. Write a number as 1000.5, without commas or spaces."
        for name, words in KINDS.items():
            if owner is kind.DESCRIPTOR and unknown[2] in schema.FILE.message_types_by_name[name].fields_by_name:
                return f"'{unknown[2]}' belongs in {words}, not {KINDS[owner.name]}; check the order of the files."
        return f"{owner.name} has no field '{unknown[2]}'. {suggestion(unknown[2], owner.fields_by_name)}"
    if unknown := re.search(r'Enum type "([\w.]+)" has no value (?:named|with number) (.*)\.', message):
        values = schema.POOL.FindEnumTypeByName(unknown[1]).values_by_name
        # All are listed, as the nearest name misleads: RELU is RECTIFIED_LINEAR, not RELU6.
        return f"{unknown[2]} is no {unknown[1].split('.')[-1]}. The choices are: {', '.join(values)}."
    if re.fullmatch(r"Couldn't parse integer: [\[(]", message):
        return "this field takes one integer. A window's axes have fields of their own, such as stride_y and stride_x."
    return message[:300]


def _find(name: str, folder: Path, folder_first: bool) -> str:
    """A path is tried from the working directory, then from `folder`; or the other way round."""
    try:
        return str(folder / name) if (folder / name).exists() and (folder_first or not Path(name).exists()) else name
    except OSError as error:
        raise ConvnetError(f"cannot look for '{name[:200]}': {error.strerror}.") from None
