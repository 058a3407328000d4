"""Describes what made an extraction's rows. See docs/reference/files.md."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from google.protobuf.message import Message

from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.definition import definition_of
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.parser import INPUT_PATHS
from convnet.formats.pbtxt.schema import enum_name
from convnet.inference.opening import AUTO, ModelSource, is_foreign
from convnet.inference.saved_rows import Setting
from convnet.ir.weights import Weights
from convnet.support.version import installed_version
from cudamat.runtime.devices import get_device

FORMAT_VERSION = 1
# A run resumes only if these entries of the record are unchanged. The others are names, or follow from these.
CHANGES = {
    "convnet_version": "another version of convnet",
    "layers": "other layers",
    "pool": "other pooling",
    "input_shape": "another input size",
    "network_sha256": "another network",
    "weights_sha256": "other weights",
    "preprocessing": "other preprocessing",
    "views": "other views of each input",
    "precision_requested": "another precision",
}
UNRECORDED_FIELDS = ("unknown_scale", "overridden")  # They explain the preprocessing, and do not change it.

Record = dict[str, Any]


class Recorder:
    """Builds the record of an extraction. It hashes the weights in a background thread, which starts at once."""

    def __init__(
        self,
        source: ModelSource,
        opened: Imported,
        layers: Mapping[str, Layer],
        pool: str | None,
        views: int,
        device: str | None,
    ) -> None:
        network, self._device = opened.network, device
        inputs = list(dict.fromkeys(map(network.data_owner, network.inputs_behind(list(layers.values())))))
        self._layers = [[name, layer.name] for name, layer in layers.items()]
        self._ties = {layer.name: layer.config.tied_data for layer in network.inputs if layer.config.tied_data}
        self._known = {
            "model": source.name,
            "weights": _weights_origin(source, opened.weights),
            "network_sha256": _network_digest(network.model),
            "input_shape": {layer.name: list(layer.shape.channels_first) for layer in inputs},
            "preprocessing": {layer.name: _preprocessing(layer.config.preprocessing) for layer in inputs},
            "layers": list(layers),
            "pool": pool or "none",
            "views": views,
            "precision_requested": AUTO
            if network.has_auto_precision
            else enum_name(network.model, "precision").lower(),
        }
        thread = ThreadPoolExecutor(1)
        self._weights_digest = thread.submit(_weights_digest, opened.weights)
        thread.shutdown(wait=False)

    def record(self, precision: str) -> Record:
        """Returns the record of rows that were computed in `precision`."""
        return self._before_the_run | {"precision": precision}

    def settings(self) -> dict[str, Setting]:
        """Returns what must be unchanged for a run to resume. It opens the device."""
        is_gpu = get_device(self._device).is_gpu
        return {name: Setting(self._before_the_run[name], change) for name, change in CHANGES.items()} | {
            "aliases": Setting(self._layers, "other layers"),
            "tied_inputs": Setting(self._ties, "another network"),
            "is_gpu": Setting(is_gpu, "the CPU" if is_gpu else "a GPU"),
        }

    @functools.cached_property
    def _before_the_run(self) -> Record:
        versions = {"format_version": FORMAT_VERSION, "convnet_version": installed_version()}
        return versions | self._known | {"weights_sha256": self._weights_digest.result()}


def stated_fields(message: Message) -> Record:
    """Returns the fields that a config sets, as JSON values. Of each input file, it keeps only the name."""
    return {field.name: _json_value(message, field.name) for field, _ in message.ListFields()}


def _preprocessing(settings: schema.Preprocessing) -> Record:
    """Returns every field that has a value or a default. A statistic for each pixel is given by its digest."""
    fields = {name: _json_value(settings, name) for name in settings.DESCRIPTOR.fields_by_name}
    for name in ("mean_image", "std_image"):
        fields[name] = fields[name] and f"sha256:{hashlib.sha256(''.join(fields[name]).encode()).hexdigest()}"
    return {name: value for name, value in fields.items() if name not in UNRECORDED_FIELDS and value != []}


def _json_value(message: Message, name: str) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, Message):
            return stated_fields(value)
        if isinstance(value, float):  # This is the shortest decimal that gives the same float32.
            return float(str(np.float32(value)))
        if isinstance(value, str):
            return _file_name(value) if value and name in INPUT_PATHS else value
        return [*map(convert, value)] if isinstance(value, Sequence) else value

    is_enum = message.DESCRIPTOR.fields_by_name[name].enum_type
    return enum_name(message, name) if is_enum else convert(getattr(message, name))


def _file_name(path: str) -> str:
    """Returns the last part of a path. A URL may hold a password or a token, so nothing of it is kept."""
    return "(a URL)" if "://" in path else os.path.basename(os.path.normpath(path))


def _weights_origin(source: ModelSource, weights: Weights) -> str:
    """Names the weights by what the user typed. Of a file that was found, it adds only the name."""
    if source.weights:
        is_folder = source.weights.expanduser().is_dir()
        return str(source.weights / weights.origin.name if weights.origin and is_folder else source.weights)
    if weights.origin:
        return weights.origin.name
    return source.name if is_foreign(source.name) else "random" if source.random_weights else "pretrained"


def _network_digest(model: schema.Model) -> str:
    """Hashes the layers and edges, without the preprocessing and the classes' names."""
    definition = definition_of(model)
    for layer in definition.layer:
        schema.clear(layer, "preprocessing", "class_name", "mask_value")
    return hashlib.sha256(definition.SerializePartialToString(deterministic=True)).hexdigest()


def _weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(weights.items()):
        digest.update(f"{name} {values.shape}\n".encode())
        digest.update(np.ascontiguousarray(values, "<f4").reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
