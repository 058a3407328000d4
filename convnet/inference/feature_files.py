"""Writes the activations of chosen layers, a row per case, into an HDF5 file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from convnet import compiler
from convnet.data.feed import Feed
from convnet.errors import ConvnetError
from convnet.files import replacing_hdf5
from convnet.layer import Layer
from convnet.network import Network
from convnet.parameters import ParameterStore
from convnet.precision import Precision


def inputs_behind(network: Network, layers: Sequence[Layer]) -> list[Layer]:
    """The input layers that `layers` depend on."""
    needed = {layer.name for layer in layers}
    for layer in reversed(network.layers.values()):
        if layer.name in needed:
            needed.update(edge.config.source for edge in layer.incoming)
    return [layer for layer in network.inputs if layer.name in needed]


def write_features(
    network: Network, store: ParameterStore, feed: Feed, precision: Precision, layers: Sequence[Layer], path: Path
) -> Iterator[int]:
    """Yields the number of rows of each batch as it is written. `path` appears only if all are."""
    program, results = compiler.feature_step(network, store, feed, precision, layers)
    with replacing_hdf5(path) as file:
        datasets = [_create_dataset(file, layer, feed.rows) for layer in layers]
        for first in range(0, feed.rows, feed.batch_size):
            count = min(feed.batch_size, feed.rows - first)
            feed.run(program, 1)
            for layer, dataset, result in zip(layers, datasets, results, strict=True):
                rows = result.download()[:count].transpose(0, 3, 1, 2).reshape(count, -1)
                if not (is_finite := np.isfinite(rows).all(axis=1)).all():
                    raise ConvnetError(
                        f"{layer.label} overflowed {precision} at row {first + is_finite.argmin()}; "
                        "normalise the data as in training, or use another --precision."
                    )
                dataset[first : first + count] = rows
            yield count


def _create_dataset(file: h5py.File, layer: Layer, rows: int) -> h5py.Dataset:
    try:
        return file.create_dataset(layer.name, (rows, layer.shape.size), np.float32)
    except (ValueError, TypeError):
        raise ConvnetError(
            f"{layer.label}: HDF5 reads its name as a path, which is taken; extract it alone, or rename it."
        ) from None
