"""What `convnet.load` returns. See docs/features.md."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from convnet.errors import ConvnetError
from convnet.importers.draft import Imported
from convnet.inference.arrays import as_finite_rows, as_floats, as_indices
from convnet.inference.compiler import POOLS
from convnet.inference.runner import Request, Runner, mean_of_views
from convnet.input_preprocessing import warn_of_guesses
from convnet.layer import Layer
from convnet.photos.listing import find_photos
from cudamat.runtime.devices import get_device


class Predictor:
    """A trained network on a device. It compiles itself for each new request, and keeps the latest few.

    `x` is an NCHW array, or photos: a path, or a list of them, each of a photo, a folder, a pattern or a list.
    For a one_hot input it is an (N, frames) array of indices.
    Results are float32, with a row per case: (N, C) for a layer of one pixel or a pooled one, and otherwise NCHW.
    """

    def __init__(self, opened: Imported, device: str | None) -> None:
        get_device(device)
        self._opened, self._runner = opened, Runner(opened.network, opened.weights, device)
        self._lock = threading.Lock()

    @property
    def layers(self) -> list[str]:
        return [config.name for config in self._opened.network.model.layer]

    def predict(self, x: Any, *, ten_crop: bool = False) -> np.ndarray:
        """The last output."""
        name = self._opened.network.last_output.name
        return self.features(x, [name], ten_crop=ten_crop)[name]

    def features(
        self, x: Any, layers: str | Iterable[str], *, pool: str | None = None, ten_crop: bool = False
    ) -> dict[str, np.ndarray]:
        """By the names given. `pool` is "average" or "max", over each channel's pixels."""
        names = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
        if pool not in (None, *POOLS):
            raise ConvnetError(f"pool is {pool!r}; it must be 'average', 'max' or None.")
        if not names:
            raise ConvnetError("no layer is named; give one or more of this network's `layers`.")
        request = Request(tuple(self._opened.network.layer(str(name)) for name in names), pool, ten_crop)
        with self._lock:
            count, batches = self._run(request, x)
            results = [np.empty((count, *self._shape(layer, pool)), np.float32) for layer in request.layers]
            first = 0
            for arrays in batches:
                for result, array in zip(results, arrays, strict=True):
                    result[first : first + len(array)] = array.reshape(-1, *result.shape[1:])
                first += len(arrays[0])
        return dict(zip(names, results, strict=True))

    def _run(self, request: Request, x: Any) -> tuple[int, Iterator[list[np.ndarray]]]:
        if (layer := self._runner.input_of(request)).config.one_hot:
            x = as_indices(x, layer)
        elif isinstance(x, str | os.PathLike):
            x = [x]
        elif isinstance(x, Iterator | Set) or (isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "OUT"):
            x = list(x)
        if isinstance(x, Sequence) and x and all(isinstance(item, str | os.PathLike) for item in x):
            paths = find_photos(x)
            warn_of_guesses(self._opened)
            self._opened = self._opened._replace(guesses_preprocessing=False)
            batches = self._runner.on_photos(request, paths)
            return len(paths), ([mean_of_views(array, request) for array in arrays] for _, arrays in batches)
        if request.ten_crop:
            raise ConvnetError("ten_crop cuts photos; give their paths instead of an array.")
        rows = x if layer.config.one_hot else _as_rows(x, layer, self._opened.shapes.get(layer.name))
        return len(rows), self._runner.on_rows(request, rows) if len(rows) else iter(())

    def _shape(self, layer: Layer, pool: str | None) -> tuple[int, ...]:
        return (layer.shape.channels,) if pool else self._opened.result_shape(layer)


def _as_rows(x: Any, layer: Layer, declared: tuple[int, ...] | None) -> np.ndarray:
    (height, width, channels), framed = layer.shape, (layer.frames, *layer.frame.channels_first)
    values = as_floats(x, "the input must be an array of numbers, or paths of photos;")
    if values.shape[1:] not in ((channels, height, width), (layer.shape.size,), declared, framed):
        remedy = "reshape it, or load the network with another input_size"
        if values.shape[1:] == (height, width, channels):
            remedy = "move the channels first, with x.transpose(0, 3, 1, 2)"
        elif values.shape == (channels, height, width):
            remedy = "add the batch's axis, with x[None]"
        taken = f"(N, {channels}, {height}, {width})"
        raise ConvnetError(f"the input has the shape {values.shape}, but {layer.label} takes {taken}; {remedy}.")
    return as_finite_rows(values, layer.shape.size)
