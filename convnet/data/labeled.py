"""Builds the data config for labeled data in any form: a folder, a table, a data config, or a program's arrays."""

import contextlib
import copy
import os
from pathlib import Path
from typing import Any

import numpy as np

from convnet.data.arrays import Arrays
from convnet.data.dataset import Dataset
from convnet.data.images.config import default_dataset_for, names_images, recordable
from convnet.data.plain import without_augmentation
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError

MAX_READ_VALUES = 1 << 25

Data = Path | Arrays


def as_data(data: Any, name: str = "the data") -> Data:
    """Returns the path, or the `(images, targets)` as `Arrays`, which must be kept while a config names them."""
    if isinstance(data, Arrays):
        return data
    if isinstance(data, str | os.PathLike):
        return Path(os.path.expanduser(data))
    if isinstance(data, tuple | list) and len(data) == 2:
        return Arrays(data[0], data[1], name)
    raise ConvnetError(
        f"{name} must be a folder, a table, a data config or a pair (images, targets), not {data!r:.60}."
    )


def read_targets(network: Network, config: schema.DatasetConfig) -> np.ndarray:
    """Returns the last output's rows of targets, as they are stored. Of many masks, it returns an even sample."""
    network, plain = Network(copy.deepcopy(network.model)), without_augmentation(config, 1)
    plain.ClearField("hold_out")
    output = network.last_output
    with contextlib.closing(Dataset(network, plain, [*network.inputs, output], True, may_skip=True)) as dataset:
        count = min(dataset.rows, max(MAX_READ_VALUES // output.row.size, 1))
        return dataset.streams[network.data_owner(output).name].read(np.arange(count) * dataset.rows // count)[0]


def is_config(data: Data) -> bool:
    return isinstance(data, Path) and not names_images(data)


def dataset_for(
    network: Network, data: str | Data, is_for_training: bool, columns: Columns = DETECTED
) -> schema.DatasetConfig:
    """Returns the data config that gives `data` to the network's input and outputs. It reads no image."""
    data = as_data(data)
    if isinstance(data, Path):
        if not os.path.exists(data):
            raise ConvnetError(f"there is no folder or file '{data}' (the working directory is {Path.cwd()}).")
        if is_config(data):
            return read_config(data, schema.DatasetConfig)
    dataset = default_dataset_for(network, is_for_training)
    images, *targets = dataset.data_config
    for stream in dataset.data_config:
        stream.file_pattern = data.file_pattern if isinstance(data, Arrays) else recordable(data)
        set_from(stream, {"image_column": columns.image or None, "label_column": columns.label or None})
    if isinstance(data, Arrays):
        for stream in targets:
            set_from(stream, {"data_type": "ARRAYS"})
        if not data.are_decoded_for(network.layer(images.layer_name)):
            stored = {"data_type": "ARRAYS", "preprocessed": data.are_floats or None}
            set_from(images, stored | {"random_resized_crop": None, "min_crop_area": None})
    return dataset
