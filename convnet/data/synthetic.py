"""Generates random data of the shapes that a network takes, for timing it."""

from pathlib import Path

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.support.atomic import replacing_hdf5

BYTE_MEAN, BYTE_STD = 127.5, 73.9


def random_dataset(network: Network, batch_size: int, batches: int, folder: Path) -> schema.DatasetConfig:
    """Writes data into `folder`, and returns its config. Inputs are bytes that each step normalizes, like images."""
    dataset = schema.DatasetConfig(batch_size=batch_size, randomize_gpu=True)
    generator, rows = np.random.default_rng(0), batch_size * batches
    for number, layer in enumerate(network.inputs + network.outputs):
        if layer.config.tied_data:
            continue
        path = str(folder / f"{number}.h5")
        stream = dataset.data_config.add(layer_name=layer.name, file_pattern=path, dataset_name="rows")
        with replacing_hdf5(Path(path)) as file:
            if layer.is_input and not layer.indices:
                file["rows"] = generator.integers(256, size=(rows, layer.shape.size), dtype=np.uint8)
                file["pixel_mean"] = np.full(layer.frame.channels, BYTE_MEAN)
                file["pixel_std"] = np.full(layer.frame.channels, BYTE_STD)
                stream.pixelwise_normalize, stream.mean_file = True, path
            else:
                file["rows"] = random_targets(layer, rows, generator)
    return dataset


def random_images(layer: Layer, rows: int) -> np.ndarray:
    """Returns rows of random bytes for an input."""
    return np.random.default_rng(0).integers(256, size=(rows, layer.shape.size), dtype=np.uint8)


def random_targets(layer: Layer, rows: int, generator: np.random.Generator) -> np.ndarray:
    """Returns random class indices or lengths or, for any other layer, random distributions over its units."""
    if layer.indices:
        return generator.integers(layer.indices.stop, size=(rows, layer.row.size))
    return generator.dirichlet(np.ones(layer.shape.size), rows).astype(np.float32)
