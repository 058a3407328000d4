"""Builds the data config that a folder or a list of images stands for."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path

from convnet.data.tables.file_lists import LIST_SUFFIXES
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.formats.pbtxt.tasks import stated_task
from convnet.support.errors import ConvnetError
from convnet.support.tasks import CLASSIFICATION
from convnet.support.text import sniff

MIN_CROP_AREA = 0.6  # A short run cannot learn from tiny crops.
CONFIG_LINE = re.compile(r"^[^#\n]*\b(data_config|layer)\s*:?\s*[{<\[]", re.MULTILINE)


def names_images(path: Path) -> bool:
    """Returns whether a path is a folder or a list of images. A .txt file may be a data config, so content decides."""
    if not os.path.isfile(path) or path.suffix.lower() not in LIST_SUFFIXES:
        return os.path.isdir(path)
    return not CONFIG_LINE.search(sniff(path))


def image_streams(dataset: schema.DatasetConfig) -> list[schema.DataStreamConfig]:
    return [stream for stream in dataset.data_config if enum_name(stream, "data_type") in ("PHOTOS", "MASKS")]


def image_dataset(
    model: schema.Model, own: schema.DatasetConfig, path: Path, is_for_training: bool
) -> schema.DatasetConfig:
    """Returns the data config for the images at `path`.

    If the model's `own` dataset has only PHOTOS and MASKS streams, it keeps its settings, and else its batch size.
    """
    if own.data_config and len(image_streams(own)) == len(own.data_config):
        dataset = copy.deepcopy(own)
    else:
        dataset = default_dataset_for(Network(model), is_for_training)
        if own.HasField("batch_size"):
            dataset.batch_size = own.batch_size
    for stream in dataset.data_config:
        stream.file_pattern = recordable(path)
    return dataset


def default_dataset(layers: Sequence[str], is_for_training: bool, pattern: str = "") -> schema.DatasetConfig:
    """Returns the PHOTOS streams of an input and its outputs, both for `convnet init` and for a bare folder.

    Images are never mirrored by default, because a mirror image may belong to another class.
    """
    streams = [{"layer_name": name, "data_type": "PHOTOS", "file_pattern": pattern} for name in layers]
    dataset = schema.DatasetConfig(data_config=streams)
    if is_for_training:
        dataset.randomize_gpu, images = True, dataset.data_config[0]
        images.random_resized_crop, images.min_crop_area = True, MIN_CROP_AREA
    return dataset


def describe_augmentation(config: schema.DataStreamConfig, further_steps: Sequence[str] = ()) -> str:
    """Returns a description of a stream's random augmentation, or an empty string."""
    steps = {
        f"random crops of {config.min_crop_area:.0%} of an image or more": (
            config.random_resized_crop and enum_name(config, "data_type") == "PHOTOS"
        ),
        "jitter": config.jitter_raw_image and enum_name(config, "data_type") == "IMAGE_RAW",
        "random shifts": config.can_translate,
        "mirroring": config.can_flip,
        "color noise": config.pca_noise_stddev,
        **dict.fromkeys(further_steps, True),
    }
    return ", ".join(step for step, is_on in steps.items() if is_on)


def recordable(path: Path) -> str:
    """Returns the path as a string that a config can hold, which must be valid UTF-8."""
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        raise ConvnetError(f"the name {str(path)!a} is not UTF-8, so a run cannot record it; rename it.") from None


def default_dataset_for(network: Network, is_for_training: bool) -> schema.DatasetConfig:
    first, *others = (layer.name for layer in network.inputs if not layer.config.tied_data)
    if others:
        raise ConvnetError(f"images feed one input, but it has '{first}' and '{others[0]}'; write a data config.")
    names = [first, *(layer.name for layer in network.outputs if not layer.config.tied_data)]
    # A crop could cut a tag's object out, or change a position or a size.
    is_cropped = all(stated_task(layer) in (CLASSIFICATION, None) for layer in network.outputs)
    dataset = default_dataset(names, is_for_training and is_cropped)
    if is_for_training:
        dataset.randomize_gpu = True
    for stream in (stream for stream in dataset.data_config if network.layers[stream.layer_name].has_masks):
        stream.data_type = schema.DataStreamConfig.MASKS
    return dataset
