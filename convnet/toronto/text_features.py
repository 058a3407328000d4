"""Writes images' features into a text file per layer, for the older form of `extract_representation_cpu`."""

import tempfile
from pathlib import Path
from typing import TextIO

import numpy as np

from convnet.data.dataset import Dataset
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.inference.dataset_passes import DatasetPasses
from convnet.inference.opening import ModelSource
from convnet.inference.runner import CPU_BATCH
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress
from convnet.support.overwrite_guard import OverwriteGuard
from cudamat.runtime.devices import get_device

IMAGENET_CROP, IMAGENET_SIDE = (224, 224), (256, 256)  # as Toronto ConvNet's network was trained


def write_text_features(
    source: ModelSource,
    layer_names: str,
    stdin: TextIO,
    means: Path,
    folder: Path,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Reads the paths of images from `stdin`, and writes `folder/LAYER.txt` for each comma-separated layer."""
    opened = source.open()
    layers = opened.network.layers_named(layer_names)
    outputs = {folder / f"{name.replace('/', '_')}.txt": layer for name, layer in layers.items()}
    if len(outputs) < len(layers):
        raise ConvnetError(f"the layers {', '.join(layers)} would share a file; extract them one at a time.")
    inputs = [source.name, source.weights, means]
    guard = OverwriteGuard("extract_representation_cpu", list(outputs), overwrite, inputs)
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "images.txt")
        listing.write_bytes(stdin.buffer.read())
        try:
            count = _write(opened, listing, means, list(layers.values()), guard, device)
        except ConvnetError as error:
            raise ConvnetError(str(error).replace(str(listing), "standard input")) from None
    log_progress(f"Wrote {count:,} rows to {', '.join(map(str, outputs))}.")


def _write(
    opened: Imported, listing: Path, means: Path, layers: list[Layer], guard: OverwriteGuard, device: str | None
) -> int:
    network = opened.network
    inputs = network.inputs_behind(layers)
    dataset = Dataset(network, _dataset_config(listing, network.data_owner(inputs[0]), means), inputs)
    guard.add_inputs(dataset.decoded_paths())
    with (
        DatasetPasses(get_device(device), dataset, opened.weights, layers) as passes,
        guard.replacing() as files,
    ):
        for arrays in passes:
            for file, array in zip(files, arrays, strict=True):
                np.savetxt(file, array, "%.9g")
    return passes.rows


def _dataset_config(listing: Path, layer: Layer, means: Path) -> schema.DatasetConfig:
    height, width, colors = layer.shape
    raw_height, raw_width = IMAGENET_SIDE if (height, width) == IMAGENET_CROP else (height, width)
    stream = schema.DataStreamConfig(
        layer_name=layer.name,
        file_pattern=str(listing),
        data_type="IMAGE_RAW",
        raw_image_size_y=raw_height,
        raw_image_size_x=raw_width,
        image_size_y=height,
        image_size_x=width,
        num_colors=colors,
        pixelwise_normalize=True,
        mean_file=str(means),
    )
    return schema.DatasetConfig(data_config=[stream], batch_size=CPU_BATCH)
