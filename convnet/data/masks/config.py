"""Gives the classes and the data config that a folder or a table of images and masks stands for."""

import os
from pathlib import Path

from convnet.data.arrays import Arrays
from convnet.data.images.config import image_dataset
from convnet.data.masks.arrays import mask_sources
from convnet.data.masks.classes import classes_in
from convnet.data.masks.listing import find_pairs
from convnet.data.masks.survey import survey
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError


def mask_classes(data: str | os.PathLike[str] | Arrays, columns: Columns = DETECTED) -> list[str]:
    """Returns the names of the classes, in the order of their indices. It reads and checks every mask."""
    if isinstance(data, Arrays):
        return classes_in(survey(data.name, mask_sources(data)))
    pairs = find_pairs(os.fspath(data), columns)
    return classes_in(survey(pairs.origin, pairs.masks))


def mask_dataset(network: Network, path: str | os.PathLike[str], is_for_training: bool) -> schema.DatasetConfig:
    """Returns a PHOTOS stream for the network's input, and a MASKS stream for its output. Neither is augmented."""
    if not network.last_output.has_masks:
        raise ConvnetError(f"'{path}' has masks, which {network.last_output.label} cannot take without PIXEL_SOFTMAX.")
    return image_dataset(network.model, schema.DatasetConfig(), Path(path), is_for_training)
