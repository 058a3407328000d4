"""Writes into an input layer's `preprocessing` what its training stream does, so that prediction does the same."""

import copy

import numpy as np

from convnet.data.hdf5.rows import Hdf5Rows
from convnet.data.rows import Rows
from convnet.data.sizes import DecodedRows, frames_per_row, raw_image_size
from convnet.data.streams.cropping import is_cropped
from convnet.data.streams.scaling import normalizes, sample_of, takes_pixels, white_of
from convnet.data.streams.sequences import sequences_of
from convnet.data.streams.stream import Stream
from convnet.data.tables.rows import TxtRows
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.preprocessing import SCALE_FIELDS, is_image, set_statistic, states_scale, statistics_for
from convnet.formats.pbtxt.schema import enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import Cropping
from cudamat.runtime.dtypes import UINT8

MAX_RECORDED_VALUES = 1 << 20  # the largest mean image; two of them must fit into a config
DECODED_TYPES = ("IMAGE_RAW", "CROPS", "SLIDING_WINDOW", "VIDEO_RAW")


def record(stream: Stream, layer: Layer, follows_layer: bool = True) -> list[str]:
    """Records a stream's preprocessing in its layer, and returns the stated fields that this replaces.

    Runs without a record never applied a layer's preprocessing to such a stream; for them `follows_layer` is False.
    """
    config, settings, has_bytes = stream.config, layer.config.preprocessing, stream.rows.dtype is UINT8
    white = 255 if has_bytes else white_of(sample := sample_of(stream.rows))
    if not (is_image(layer) or layer.config.HasField("preprocessing")):
        # Other rows need a record only if bytes would need scaling. Zeros and ones say nothing of a scale.
        is_divided = white == 1 and (sample % 1).any()
        if not (is_divided or (white == 255 and normalizes(config))):
            return []
    stated, cropping, is_stated = copy.deepcopy(settings), stream.croppings[layer.name], states_scale(layer)
    if normalizes(config) or not is_stated:
        keeps_scale = False
    elif has_bytes or (config.preprocessed and enum_name(config, "data_type") != "ARRAYS"):
        keeps_scale = follows_layer
    else:  # A program's floats are always marked `preprocessed`, so that does not vouch for their scale.
        keeps_scale = _may_be_normalized(sample, white, layer)
    if not keeps_scale:
        black, white = (-1, 1) if not white and _is_centered(sample) else (0, white)
        _record_scale(stream, layer, black, white)
    # Rows that were prepared elsewhere are taken to have been resized as the layer states.
    is_prepared = keeps_scale and (config.preprocessed or not has_bytes) and not is_cropped(cropping)
    if is_image(layer) and not is_prepared:
        _record_geometry(config, layer, cropping)
    changed = [field.name for field, value in stated.ListFields() if getattr(settings, field.name) != value]
    settings.overridden[:] = sorted({*settings.overridden, *changed})
    return [name for name in changed if name != "unknown_scale"]


def record_defaults(layer: Layer) -> None:
    """Records that a PHOTOS stream, which follows its layer, used the defaults wherever the layer states nothing."""
    settings = layer.config.preprocessing
    settings.SetInParent()
    if not states_scale(layer):
        set_from(settings, {"mean": [0], "std": [1]})


def record_old_run(network: Network) -> None:
    """Records the preprocessing of a run that did not do so itself, as far as its training data can still be read."""
    for config in network.model.train_dataset.data_config:
        if not takes_pixels(config, layer := network.layer(config.layer_name)):
            continue
        try:
            record(Stream(config, _rows_of_old_run(config, layer), [layer]), layer, follows_layer=False)
        except ConvnetError:
            if normalizes(config):
                schema.clear(layer.config.preprocessing, *SCALE_FIELDS)
                layer.config.preprocessing.unknown_scale = "its run's training data or mean_file cannot be read"


def _rows_of_old_run(config: schema.DataStreamConfig, layer: Layer) -> Rows:
    if (kind := enum_name(config, "data_type")) in DECODED_TYPES:
        return DecodedRows(config, layer, frames_per_row(config))  # No file is opened.
    rows: Rows = Hdf5Rows(config) if kind == "HDF5" else TxtRows(config, layer)
    return sequences_of(rows, config) if config.is_sequence else rows


def _may_be_normalized(sample: np.ndarray, white: int | None, layer: Layer) -> bool:
    """Returns whether floats can be what the layer's own mean and standard deviation make of images."""
    mean, std = statistics_for(layer, layer.config.preprocessing)
    if _is_centered(sample):
        return np.allclose(mean, 127.5) and np.allclose(std, 127.5)
    if not np.ptp(sample) or not sample.min() >= 0:
        return True
    if white:
        return np.allclose(mean, 0) and np.allclose(std, 255 / white)
    return bool(mean.max() <= 0 and sample.max() <= 2 * ((255 - mean) / std).max())


def _is_centered(sample: np.ndarray) -> bool:
    """Returns whether floats are gray levels that run from -1 to 1. Those two values alone say nothing of a scale."""
    return bool(sample.min() < 0 and white_of((sample + 1) / 2) == 1 and (sample % 1).any())


def _record_scale(stream: Stream, layer: Layer, black: int, white: int | None) -> None:
    settings, cropping = layer.config.preprocessing, stream.croppings[layer.name]
    schema.clear(settings, *SCALE_FIELDS, "bgr")
    statistics = stream.statistics or (np.zeros(1), np.ones(1))
    if not white:
        settings.unknown_scale = "it was trained on floats that are not plain pixels"
    elif stream.config.normalize_local:
        settings.unknown_scale = "it was trained with normalize_local, which only a data config can apply"
    elif cropping.height > cropping.stored_height or cropping.width > cropping.stored_width:
        settings.unknown_scale = "it was trained on images that crop_padding enlarged"
    elif min(layer.shape.size, len(statistics[0])) > MAX_RECORDED_VALUES:
        settings.unknown_scale = f"its mean image has over {MAX_RECORDED_VALUES:,} values, too many to record"
    else:
        for name, values in (("mean", statistics[0] - black), ("std", statistics[1])):
            center = _in_center(values, cropping).reshape(layer.shape.channels, -1)
            set_statistic(settings, name, center / (white - black))


def _in_center(values: np.ndarray, cropping: Cropping) -> np.ndarray:
    """Returns a statistic's value for each element of the center crop, given one in all, per channel or per element."""
    channels, stored_height, stored_width, height, width = cropping[:5]
    shape = (-1, 1, 1) if len(values) in (1, channels) else (channels, stored_height, stored_width)
    whole = np.broadcast_to(values.reshape(shape), (channels, stored_height, stored_width))
    top, left = (stored_height - height) // 2, (stored_width - width) // 2
    return whole[:, top : top + height, left : left + width]


def _record_geometry(config: schema.DataStreamConfig, layer: Layer, cropping: Cropping) -> None:
    kind, settings, size = enum_name(config, "data_type"), layer.config.preprocessing, list(layer.shape[:2])
    stored = [max(cropping.stored_height, size[0]), max(cropping.stored_width, size[1])]
    box = list(raw_image_size(config, layer)) if kind == "IMAGE_RAW" else stored
    set_from(settings, {"box": box if box != size else None, "stored_size": stored if stored != size else None})
    if settings.box or settings.resize != min(size):
        settings.ClearField("resize")
    if kind in DECODED_TYPES:
        is_stretched = kind == "VIDEO_RAW" or (kind == "CROPS" and config.warp_bbox)
        set_from(settings, {"fit": "STRETCH" if is_stretched else None, "interpolation": "HALF_PIXEL_BILINEAR"})
    elif stored != size and enum_name(settings, "fit") == "LETTERBOX":
        settings.ClearField("fit")
