"""Decides which preprocessing an opened model applies: its own, its run's, or the one that the user asks for."""

import contextlib
import copy
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from convnet.data.streams.recording import record_old_run
from convnet.formats.draft import Imported
from convnet.formats.initialization import starts_untrained
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.definition import definition_of, take_preprocessing
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.preprocessing import (
    SCALE_FIELDS,
    mark_unknown,
    rescale,
    set_statistic,
    states_preprocessing,
    states_scale,
    statistics_for,
    unknown_scale,
)
from convnet.formats.pbtxt.schema import enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.formats.runs.record import read_record
from convnet.formats.runs.saved import SavedRun
from convnet.support.errors import ConvnetError, concerning, suggestion

MAX_STATISTICS = {"mean": 1, "std": 10}  # Larger values can only be meant for pixels from 0 to 255.
# "crop" is the fraction of the resized image that the layer covers.
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "crop": 0.875},
    "inception": {"mean": [0.5], "std": [0.5], "crop": 0.875},
    "caffe": {"mean": [103.939 / 255, 116.779 / 255, 123.68 / 255], "std": [1 / 255], "bgr": True, "crop": 0.875},
    "unit": {"mean": [0], "std": [1]},
    "bytes": {"mean": [0], "std": [1 / 255]},
}


def with_overrides(opened: Imported, preprocessing: Mapping[str, Any] | None) -> Imported:
    """Replaces fields of each input's preprocessing by those given, among which "preset" stands for several."""
    if not isinstance(preprocessing, Mapping | None):
        raise ConvnetError(f"preprocessing is {preprocessing!r:.60}; give a dict, such as {{'preset': 'imagenet'}}.")
    with concerning("preprocessing"):
        for layer in opened.network.inputs if preprocessing else ():
            if not knows_scale(opened, layer):
                mark_unknown(layer)
            fields = dict(preprocessing or {})
            if (preset := fields.pop("preset", None)) is not None:
                _apply_preset(layer, str(preset))
            _override(layer, fields)
    return opened


def knows_scale(opened: Imported, layer: Layer) -> bool:
    """Returns whether it is known what the layer expects of pixels. Weights that were never trained expect nothing."""
    if states_scale(layer):
        return True
    weights = (parameter for parameter in opened.network.parameters if parameter.belongs_to_edge)
    is_untrained = all(not opened.weights.origin and starts_untrained(p, opened.network.model) for p in weights)
    return is_untrained and not layer.config.preprocessing.unknown_scale


def require_scale(opened: Imported, layer: Layer, other_remedy: str = "") -> None:
    if not knows_scale(opened, layer):
        raise unknown_scale(layer, other_remedy)


def bind_to_run(model: schema.Model, model_path: Path, run: SavedRun, is_whole: bool = False) -> None:
    """Does `SavedRun.bind`, and gives the model's inputs the preprocessing with which the run was trained.

    A run that predates records did not record what its streams did, so that is found from its training data.
    """
    run.bind(model, model_path, is_whole)
    if not (trained := run.model):
        return
    if predates_records := not run.record:
        trained = copy.deepcopy(trained)
        with contextlib.suppress(ConvnetError):
            record_old_run(Network(trained))
    used = {layer.name: layer.preprocessing for layer in trained.layer if layer.HasField("preprocessing")}
    for layer in (layer for layer in model.layer if layer.name in used):
        own = used[layer.name]
        may_be_stated_since = not predates_records or (own.unknown_scale and not own.overridden)
        if not (may_be_stated_since and layer.HasField("preprocessing")):
            take_preprocessing(layer, own)


def inherit_from_pretrained(model: schema.Model) -> None:
    """Gives an input that states no preprocessing the one recorded with the pretrained weights that read it."""
    if not (model.pretrained_model or any(edge.pretrained_model for edge in model.edge)):
        return
    destinations = {edge.dest for edge in model.edge}
    inputs = {layer.name: layer for layer in model.layer if layer.name not in destinations}
    sizes = {layer.name: (layer.image_size_y, layer.image_size_x) for layer in definition_of(model).layer}
    for edge in (edge for edge in model.edge if edge.source in inputs):
        layer, path = inputs[edge.source], edge.pretrained_model or model.pretrained_model
        is_random = edge.HasField("initialization") and enum_name(edge, "initialization") != "PRETRAINED"
        if not path or is_random or states_preprocessing(layer):
            continue
        name = edge.pretrained_edge_name.partition(":")[0] or layer.name
        with contextlib.suppress(ConvnetError):  # Loading the weights will report it.
            for old in record.network.layer if (record := read_record(Path(path))) else ():
                if old.name == name and old.HasField("preprocessing"):
                    set_from(old.preprocessing, {"overridden": None, "bit_depth": None})
                    rescale(old.preprocessing, (old.image_size_y, old.image_size_x), sizes[layer.name])
                    take_preprocessing(layer, old.preprocessing)


def _apply_preset(layer: Layer, name: str) -> None:
    if name.lower() not in PRESETS:
        raise ConvnetError(f"there is no preset '{name}'. {suggestion(name, PRESETS)}")
    fields, settings = dict(PRESETS[name.lower()]), layer.config.preprocessing
    if crop := fields.pop("crop", None):
        schema.clear(settings, "fit", "interpolation", "box", "stored_size", "crop_rounds_down")
        settings.resize = round(min(layer.shape[:2]) / crop)
    set_from(settings, dict.fromkeys((*SCALE_FIELDS, "bgr")) | fields)


def _override(layer: Layer, fields: Mapping[str, Any]) -> None:
    own = layer.config.preprocessing
    if fields.get("bgr") not in (None, own.bgr):  # The statistics that remain must follow their channels.
        own.mean.reverse()
        own.std.reverse()
        if (own.mean_image or own.std_image) and layer.shape.channels == 3:
            for name, values in zip(("mean", "std"), statistics_for(layer, own), strict=True):
                set_statistic(own, name, values.reshape(3, -1)[::-1] / 255)
    replaced = {"mean": ["mean_image"], "std": ["std_image"], "resize": ["box", "stored_size"]}
    set_from(own, {old: None for name in fields for old in replaced.get(name, ())})
    for name, value in fields.items():
        set_from(own, {name: [value] if name in ("mean", "std") and isinstance(value, Real) else value})
    if own.mean and own.std:
        own.ClearField("unknown_scale")
    for name, limit in MAX_STATISTICS.items():
        if name in fields and (largest := max(getattr(own, name), default=0)) > limit:
            raise ConvnetError(
                f"{name} is {largest:g}, but it applies to pixels from 0 to 1. If the mean and the std are for pixels "
                "from 0 to 255, divide both by 255."
            )
