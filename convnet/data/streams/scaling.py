"""Gives a stream's rows the preprocessing that their input layer states.

A stream that normalizes, or is marked `preprocessed`, is left alone. Otherwise bytes get the layer's mean and standard
deviation, as image files do, and floats reach the layer as they are, as float arrays do.
"""

import numpy as np

from convnet.data.rows import Rows
from convnet.data.streams.stream import Stream
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import TRAINING_REMEDY, states_scale, statistics_for, unknown_scale
from convnet.formats.pbtxt.schema import enum_name
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import UINT8

SAMPLED_ROWS, SAMPLED_VALUES = 64, 1 << 20
GRAY_LEVEL_TOLERANCE = 0.07  # Rounding pixel / 255 to float16 moves it by up to this many gray levels.
TO_PASS = "If the rows are meant to reach the layer as they are, add `preprocessed: true` to their data_config."


def normalizes(config: schema.DataStreamConfig) -> bool:
    return config.normalize or config.pixelwise_normalize or config.normalize_local


def takes_pixels(config: schema.DataStreamConfig, layer: Layer) -> bool:
    """Returns whether this is an input whose rows may be pixels, other than from PHOTOS, which always follow it."""
    is_other = enum_name(config, "data_type") in ("PHOTOS", "DUMMY", "TEXT", "BOUNDING_BOX")
    return layer.is_input and not layer.indices and not is_other


def follow_layer(stream: Stream, layer: Layer) -> None:
    """Gives a stream of bytes its layer's mean and standard deviation, and refuses floats that need them."""
    if normalizes(stream.config) or stream.config.preprocessed:
        return
    rows, settings = stream.rows, layer.config.preprocessing
    if not states_scale(layer):
        if settings.unknown_scale and rows.dtype is UINT8:
            raise unknown_scale(layer, f"{TRAINING_REMEDY} {TO_PASS}")
    elif rows.dtype is UINT8:
        _adopt_statistics(stream, layer)
    elif (white := white_of(sample := sample_of(rows))) and np.ptp(sample):
        mean, std = statistics_for(layer, settings)
        if not (np.allclose(mean, 0) and np.allclose(std, 255 / white)):
            raise ConvnetError(
                f"{rows.name} holds plain pixels from 0 to {white}, but {layer.label} expects them normalized, and "
                "its `preprocessing` applies only to uint8 rows. Store them as uint8 from 0 to 255, or normalize "
                f"them with a mean_file. {TO_PASS}"
            )


def sample_of(rows: Rows) -> np.ndarray:
    """Returns some rows from all over a stream that is stored rather than decoded."""
    count = min(rows.count, SAMPLED_ROWS, max(SAMPLED_VALUES // rows.width, 1))
    return rows.read(np.linspace(0, rows.count - 1, count).astype(np.int64))  # type: ignore[attr-defined]


def white_of(sample: np.ndarray) -> int | None:
    """Returns 1 or 255 if all values are among the 256 gray levels from 0 to that, and otherwise None."""
    if not (sample.min() >= 0 and sample.max() <= 255):
        return None
    white = 1 if sample.max() <= 1 else 255
    levels = sample * (255 / white)
    return white if np.abs(levels - levels.round()).max() <= GRAY_LEVEL_TOLERANCE else None


def _adopt_statistics(stream: Stream, layer: Layer) -> None:
    mean, std = statistics_for(layer, layer.config.preprocessing)
    cropping = next(iter(stream.croppings.values()))
    stream.reverses_colors = layer.config.preprocessing.bgr and layer.frame.channels == 3
    if not mean.any() and (std == 1).all():
        return
    if not (np.ptp(mean) or np.ptp(std)):
        mean, std = np.resize(mean, cropping.channels), np.resize(std, cropping.channels)
    if len(mean) not in (cropping.channels, stream.rows.width):
        raise ConvnetError(
            f"{layer.label} has a mean for each of its pixels, which does not fit the larger rows of "
            f"{stream.rows.name}; normalize them with the mean_file that it was trained with."
        )
    stream.statistics = mean, std
