"""Builds the data config that a text file stands for, and gives a model the alphabet of its texts."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from convnet.data.images.config import CONFIG_LINE, recordable
from convnet.data.text.characters import read_text
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import enum_name
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.text import sniff

TRAINING_FRACTION, VALIDATION_PARTS = 0.9, 10
MAX_OVERLAPPING_CHARACTERS = 32 << 20  # Sequences overlap as far as this total length allows.
_CONFIG_START = re.compile(rf"(?:\s|#.*)*+(?:{'|'.join(schema.DatasetConfig.DESCRIPTOR.fields_by_name)})\s*[:{{<]")


def names_text(model: schema.Model, path: Path) -> bool:
    """Returns whether the model reads characters and the file is not a data config. A text may quote one later on."""
    if len({layer.one_hot for layer in _character_layers(model)}) < 2:
        return False
    if not os.path.isfile(path):
        return path.suffix.lower() != ".pbtxt"
    start = sniff(path)
    signs = _CONFIG_START.match(start), CONFIG_LINE.search(start)
    return not (any if path.suffix.lower() == ".pbtxt" else all)(signs)


def text_streams(*datasets: schema.DatasetConfig) -> list[schema.DataStreamConfig]:
    return [stream for data in datasets for stream in data.data_config if enum_name(stream, "data_type") == "TEXT"]


def train_on_text(model: schema.Model, path: Path, has_validation: bool) -> None:
    """Makes the text the training data. Its last tenth validates, unless there is other validation data."""
    length, frames = len(read_text(path).codes), max(max(layer.image_size_t for layer in _character_layers(model)), 1)
    trained_on = {stream.file_pattern for stream in text_streams(model.train_dataset)}
    if trained_on & {stream.file_pattern for stream in text_streams(model.valid_dataset)}:
        model.ClearField("valid_dataset")
    fields: dict[str, float] = {"stride": min(max(math.ceil(length * frames / MAX_OVERLAPPING_CHARACTERS), 1), frames)}
    if not (has_validation or model.valid_dataset.data_config):
        if length >= (needed := VALIDATION_PARTS * (frames + 1)):
            fields["text_end"] = TRAINING_FRACTION
            _set_dataset(model, model.valid_dataset, path, text_start=TRAINING_FRACTION)
        elif length > frames:
            model.ClearField("valid_dataset")
            warn(f"{path} has {length:,} characters, and it takes {needed:,} to validate on the last tenth; all train.")
    _set_dataset(model, model.train_dataset, path, **fields)
    model.train_dataset.randomize_gpu = True


def validate_on_text(model: schema.Model, path: Path) -> None:
    _set_dataset(model, model.valid_dataset, path)


def name_characters(model: schema.Model) -> None:
    """Gives the layers that TEXT feeds an alphabet: that of one of them, or else all that the texts hold."""
    layers = _fed_by_text(model)
    alphabet = next((list(layer.class_name) for layer in layers if layer.class_name), None)
    if layers and not alphabet:
        paths = [stream.file_pattern for stream in text_streams(model.train_dataset, model.valid_dataset)]
        alphabet = sorted({character for path in paths for character in read_text(path).alphabet})
    for layer in layers:
        _set_alphabet(layer, alphabet or ())


def keep_alphabet(model: schema.Model, trained: schema.Model | None) -> None:
    """Gives the model's layers the alphabet, and so the size, that they were `trained` with."""
    alphabets = {layer.name: layer.class_name for layer in _fed_by_text(trained)} if trained else {}
    for layer in _character_layers(model):
        _set_alphabet(layer, alphabets.get(layer.name, ()))


def _set_alphabet(layer: schema.Layer, alphabet: Iterable[str]) -> None:
    if not layer.class_name:
        layer.class_name.extend(alphabet)
        layer.num_channels = len(layer.class_name) or layer.num_channels


def _character_layers(model: schema.Model) -> list[schema.Layer]:
    """Returns the inputs and outputs that can take characters."""
    sources = {edge.source for edge in model.edge}
    return [
        layer
        for layer in model.layer
        if layer.one_hot or (enum_name(layer, "activation") == "FRAME_SOFTMAX" and layer.name not in sources)
    ]


def _fed_by_text(model: schema.Model) -> list[schema.Layer]:
    names = {stream.layer_name for stream in text_streams(model.train_dataset, model.valid_dataset)}
    return [layer for layer in _character_layers(model) if names & {layer.name, layer.tied_data, *layer.alias}]


def _set_dataset(model: schema.Model, dataset: schema.DatasetConfig, path: Path, **fields: float) -> None:
    """Replaces `dataset` with the TEXT streams of a file, keeping only its batch size."""
    layers, dests = _character_layers(model), {edge.dest for edge in model.edge}
    if others := [layer.name for layer in model.layer if not (layer.name in dests or layer.one_hot)]:
        raise ConvnetError(f"a text feeds only one_hot inputs, and layer '{others[0]}' is none; write a data config.")
    common = {"file_pattern": recordable(path), "data_type": "TEXT", **fields}
    streams = [{"layer_name": layer.name, **common} for layer in layers if not layer.tied_data]
    batch_size = dataset.batch_size if dataset.HasField("batch_size") else None
    dataset.CopyFrom(schema.DatasetConfig(data_config=streams, batch_size=batch_size))
