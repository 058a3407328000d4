"""The data config that a folder or a list of photos stands for."""

import copy
import os
import re
from pathlib import Path

from convnet.config import schema
from convnet.config.schema import Config, enum_name
from convnet.errors import ConvnetError
from convnet.network import Network
from convnet.photos.listing import LIST_SUFFIXES
from convnet.text import SNIFFED_BYTES, decode, read_bytes

FINE_TUNING_CROP_AREA = 0.5  # a short run cannot learn from the usual, tiny crops
CONFIG_LINE = re.compile(r"^[^#\n]*\b(data_config|layer)\s*:?\s*[{<\[]", re.MULTILINE)


def names_photos(path: Path) -> bool:
    """A data config may be called train.txt too, so such a file is told by its content."""
    if not os.path.isfile(path) or path.suffix.lower() not in LIST_SUFFIXES:
        return os.path.isdir(path)
    return not CONFIG_LINE.search(decode(read_bytes(path, SNIFFED_BYTES)))


def photo_streams(dataset: Config) -> list[Config]:
    return [stream for stream in dataset.data_config if enum_name(stream, "data_type") == "PHOTOS"]


def photo_dataset(model: Config, own: Config, path: Path, is_for_training: bool) -> Config:
    """If the model's `own` dataset is of photos too, it keeps its settings. Any other gives only its batch size."""
    if own.data_config and len(photo_streams(own)) == len(own.data_config):
        dataset = copy.deepcopy(own)
    else:
        dataset = _usual_dataset(Network(model), is_for_training)
        if own.HasField("batch_size"):
            dataset.batch_size = own.batch_size
    for stream in dataset.data_config:
        stream.file_pattern = recordable(path)
    return dataset


def recordable(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        raise ConvnetError(f"the name {str(path)!a} is not UTF-8, so a run cannot record it; rename it.") from None


def _usual_dataset(network: Network, is_for_training: bool) -> Config:
    first, *others = (layer.name for layer in network.inputs if not layer.config.tied_data)
    if others:
        raise ConvnetError(f"photos feed one input, but it has '{first}' and '{others[0]}'; write a data config.")
    names = [first, *(layer.name for layer in network.outputs if not layer.config.tied_data)]
    dataset = schema.DatasetConfig(data_config=[{"layer_name": name, "data_type": "PHOTOS"} for name in names])
    if is_for_training:
        dataset.randomize_gpu = dataset.data_config[0].random_resized_crop = dataset.data_config[0].can_flip = True
        if network.model.pretrained_model:
            dataset.data_config[0].min_crop_area = FINE_TUNING_CROP_AREA
    return dataset
