"""The older `extract_representation_cpu`: from the paths of images on standard input to a text file for each layer."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from convnet.data.dataset import Dataset
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.schema import Config
from convnet.inference.dataset_passes import DatasetPasses
from convnet.inference.opening import open_model, set_precision
from convnet.inference.runner import CPU_BATCH
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.terminal import say
from cudamat.runtime.devices import get_device

IMAGENET_CROP, IMAGENET_SIDE = (224, 224), (256, 256)  # as the original's network was trained


def write_text_features(arguments: Namespace) -> None:
    opened = open_model(arguments.model, arguments.parameters)
    set_precision(opened.network.model, arguments.precision)
    layers = opened.network.layers_named(arguments.layer)
    outputs = {arguments.output / f"{name.replace('/', '_')}.txt": layer for name, layer in layers.items()}
    if len(outputs) < len(layers):
        raise ConvnetError(f"the layers {', '.join(layers)} would share a file; extract them one at a time.")
    inputs = [arguments.model, arguments.parameters, arguments.mean]
    guard = OverwriteGuard("extract_representation_cpu", list(outputs), arguments.overwrite, inputs)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "images.txt")
        listing.write_bytes(sys.stdin.buffer.read())
        try:
            count = _write(arguments, opened, listing, list(layers.values()), guard)
        except ConvnetError as error:
            raise ConvnetError(str(error).replace(str(listing), "standard input")) from None
    say(f"Wrote {count:,} rows to {', '.join(map(str, outputs))}.")


def _write(arguments: Namespace, opened: Imported, listing: Path, layers: list[Layer], guard: OverwriteGuard) -> int:
    network = opened.network
    inputs = network.inputs_behind(layers)
    dataset = Dataset(network, _images(listing, network.data_owner(inputs[0]), arguments.mean), inputs)
    guard.add_inputs(dataset.decoded_paths())
    with (
        DatasetPasses(get_device(arguments.device), dataset, opened.weights, layers) as passes,
        guard.replacing() as files,
    ):
        for arrays in passes:
            for file, array in zip(files, arrays, strict=True):
                np.savetxt(file, array, "%.9g")
    return passes.rows


def _images(listing: Path, layer: Layer, means: Path) -> Config:
    height, width, colours = layer.shape
    raw_height, raw_width = IMAGENET_SIDE if (height, width) == IMAGENET_CROP else (height, width)
    stream = {
        "layer_name": layer.name,
        "file_pattern": str(listing),
        "data_type": "IMAGE_RAW",
        "raw_image_size_y": raw_height,
        "raw_image_size_x": raw_width,
        "image_size_y": height,
        "image_size_x": width,
        "num_colors": colours,
        "pixelwise_normalize": True,
        "mean_file": str(means),
    }
    return schema.DatasetConfig(data_config=[stream], batch_size=CPU_BATCH)
