"""Offers Toronto ConvNet's Python class, which only runs forward, and its GPU locks. See docs/guides/toronto.md."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from convnet.formats.draft import Imported
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import states_scale
from convnet.inference.arrays import as_finite_rows, as_floats, as_indices, as_numbers
from convnet.inference.image_arrays import normalized
from convnet.inference.opening import open_model, open_network
from convnet.inference.runner import Request, Runner
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import open_hdf5, read_floats
from cudamat import cuda_set_device, gpu_lock2
from cudamat.matrix.storage import use_device
from cudamat.runtime.devices import gpu_count

_locked: set[int] = set()


class ConvNet:
    """Runs a network with one input on cudamat's device, as Toronto ConvNet's Python class does.

    Until `Load`, it has the weights that `convnet.load` would choose. If there are none, `Fprop` raises `ConvnetError`,
    unless `random_weights` is set.
    """

    def __init__(self, model_pbtxt: str | os.PathLike[str], *, random_weights: bool = False) -> None:
        self._path, self._random_weights = Path(model_pbtxt).expanduser().absolute(), random_weights
        self._network = open_network(str(self._path), None, None)
        self._weights: Weights | None = None
        self._runner: Runner | None = None
        self._normalizer: tuple[np.ndarray, np.ndarray] | None = None
        self._latest: tuple[Runner, np.ndarray] | None = None  # what Fprop ran, and on which rows
        self._states: dict[str, np.ndarray] = {}
        self._asked: set[str] = set()

    def Load(self, params_h5: str | os.PathLike[str]) -> None:
        """Takes a checkpoint's weights. It refuses a model that was edited since they were trained."""
        self._take(open_model(self._path, params_h5))

    def SetNormalizer(self, means_h5: str | os.PathLike[str], size_y: int, size_x: int) -> None:
        """Makes each later sample (x - pixel_mean) / pixel_std, for channels of `size_y` by `size_x` pixels."""
        layer = self._input
        with open_hdf5(Path(means_h5).expanduser()) as file:
            mean, std = (read_floats(file, name, max_size=layer.frame.size) for name in ("pixel_mean", "pixel_std"))
        if mean.size != std.size or min(size_y, size_x) < 1 or mean.size * size_y * size_x != layer.frame.size:
            raise ConvnetError(
                f"{means_h5} has {mean.size} means and {std.size} standard deviations, for channels of "
                f"{size_y}x{size_x} pixels, but {layer.label} is {layer.frame}; check the file and the size."
            )
        mean, std = (np.tile(np.repeat(x, size_y * size_x), layer.frames) for x in (mean, std))
        self._normalizer = mean, np.where(std == 0, 1, std)

    def SetBatchSize(self, n: int) -> None:
        """Does nothing, since `Fprop` takes any number of samples."""

    def Fprop(self, array: Any) -> None:
        """Runs the samples along the first axis, each in the order [channel][y][x].

        Without `SetNormalizer`, a uint8 array gets the mean and standard deviation of the model's preprocessing. Only
        the layers that `GetState` has been asked for are kept, so that the others can be fused away.
        """
        if (weights := self._weights) is None:
            weights = self._take(open_model(self._path, random_weights=self._random_weights))
        rows = self._rows(array)
        self._runner = self._runner or Runner(self._network, weights, str(use_device()).split()[0])
        self._latest, self._states = (self._runner, rows), {}
        self._compute(self._runner, rows, self._asked)

    def GetState(self, layer: str) -> np.ndarray:
        """Returns a layer's values in the latest `Fprop`, with a row for each sample."""
        if not self._latest:
            raise ConvnetError(f"{self._network.layer(layer).label} has no state yet; call Fprop first.")
        name = self._latest[0].network.layer(layer).name
        if name not in self._states:
            self._compute(*self._latest, set())
        self._asked.add(name)
        return self._states[name].copy()

    def GetLayerNames(self) -> list[str]:
        """Returns the layers' names, each after those of the layers that it reads."""
        return list(self._network.layers)

    def GetNumDims(self, layer: str) -> int:
        """Returns the number of values in one sample of a layer."""
        return self._network.layer(layer).shape.size

    @property
    def _input(self) -> Layer:
        return self._network.data_owner(self._network.inputs[0])

    def _take(self, opened: Imported) -> Weights:
        """Adopts the weights with their network, which has its run's classes and preprocessing."""
        self._network, self._weights, self._runner = opened.network, opened.weights, None
        return opened.weights

    def _rows(self, array: Any) -> np.ndarray:
        if self._input.config.one_hot:
            return as_indices(array, self._input).copy()
        layer, rows = self._input, as_numbers(array, "Fprop takes an array of numbers,")
        if not rows.ndim or not rows.size or rows.size != len(rows) * layer.shape.size:
            raise ConvnetError(
                f"the input has the shape {rows.shape}, but {layer.label} takes one or more samples of "
                f"{layer.shape.size} values ({layer.shape}); the first axis must count them."
            )
        if rows.dtype == np.uint8 and states_scale(layer) and not self._normalizer:
            return normalized(rows.reshape(len(rows), -1), layer)
        rows = as_finite_rows(as_floats(rows, "").copy(), layer.shape.size)
        if self._normalizer:
            rows -= self._normalizer[0]
            rows /= self._normalizer[1]
        return rows

    def _compute(self, runner: Runner, rows: np.ndarray, wanted: set[str]) -> None:
        """Computes the states of the `wanted` layers or, if there are none, of all layers."""
        layers = tuple(layer for name, layer in runner.network.layers.items() if name in wanted or not wanted)
        states, first = {layer.name: np.empty((len(rows), layer.shape.size), np.float32) for layer in layers}, 0
        for arrays in runner.on_rows(Request(layers), rows):
            for state, array in zip(states.values(), arrays, strict=True):
                state[first : first + len(array)].reshape(array.shape)[...] = array
            first += len(arrays[0])
        self._states = states | self._states


def LockGPU(max_retries: int = 10) -> int:
    """Locks a free board until `FreeGPU` or the program's end, makes it cudamat's device, and returns it.

    It tries once a second. The CPU is board 0, and needs no lock.
    """
    if not gpu_count():
        return 0
    for attempt in range(max_retries):
        time.sleep(min(attempt, 1))
        if (board := gpu_lock2.obtain_lock_id()) >= 0:
            _locked.add(board)
            cuda_set_device(board)
            return board
    raise ConvnetError("every GPU is locked; wait for one, or set CUDAMAT_DEVICE=cpu.")


def FreeGPU(board: int) -> None:
    """Frees the board's lock, if this program took it."""
    if board in _locked:
        _locked.remove(board)
        gpu_lock2.free_lock(board)
