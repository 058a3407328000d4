"""The original's Python class, which only runs forward, and its locks on boards. See docs/toronto.md."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from convnet import checkpoint
from convnet.errors import ConvnetError
from convnet.files import open_hdf5, read_floats
from convnet.inference.arrays import as_finite_rows, as_floats, as_indices
from convnet.inference.runner import Request, Runner
from convnet.layer import Layer
from convnet.opening import open_model, open_network
from convnet.weights import Weights
from cudamat import cuda_set_device, gpu_lock2
from cudamat.matrix.storage import use_device
from cudamat.runtime.devices import gpu_count

_locked: set[int] = set()


class ConvNet:
    """It runs on cudamat's device. Until `Load`, it has the weights of its last timestamp, or the initial ones."""

    def __init__(self, model_pbtxt: str | os.PathLike[str]) -> None:
        self._path = Path(model_pbtxt).expanduser().absolute()
        self._network = open_network(str(self._path), None, None)
        self._input = self._network.data_owner(self._network.inputs[0])
        self._weights: Weights | None = None
        self._runner: Runner | None = None
        self._normalizer: tuple[np.ndarray, np.ndarray] | None = None
        self._latest: tuple[Runner, np.ndarray] | None = None  # what Fprop ran, and on which rows
        self._states: dict[Layer, np.ndarray] = {}
        self._asked: set[Layer] = set()

    def Load(self, params_h5: str | os.PathLike[str]) -> None:
        weights = Weights(self._network.parameters)
        checkpoint.load(Path(params_h5).expanduser(), weights)
        self._weights, self._runner = weights, None

    def SetNormalizer(self, means_h5: str | os.PathLike[str], size_y: int, size_x: int) -> None:
        """Each later case becomes (x - pixel_mean) / pixel_std, for colours of `size_y` by `size_x` pixels."""
        layer = self._input
        with open_hdf5(Path(means_h5).expanduser()) as file:
            mean, deviation = (
                read_floats(file, name, max_size=layer.frame.size) for name in ("pixel_mean", "pixel_std")
            )
        if mean.size != deviation.size or min(size_y, size_x) < 1 or mean.size * size_y * size_x != layer.frame.size:
            raise ConvnetError(
                f"{means_h5} has {mean.size} means and {deviation.size} deviations, for colours of {size_y}x{size_x} "
                f"pixels, but {layer.label} is {layer.frame}; check the file and the size."
            )
        mean, deviation = (np.tile(np.repeat(x, size_y * size_x), layer.frames) for x in (mean, deviation))
        self._normalizer = mean, np.where(deviation == 0, 1, deviation)

    def SetBatchSize(self, n: int) -> None:
        """There is nothing to prepare: `Fprop` takes any number of cases."""

    def Fprop(self, array: Any) -> None:
        """It keeps the layers that `GetState` has been asked for, so that the others can be fused away."""
        rows = self._rows(array)
        if not self._runner:
            device = use_device()
            weights = open_model(self._path).weights if self._weights is None else self._weights
            self._runner = Runner(self._network, weights, str(device).split()[0])
        self._latest, self._states = (self._runner, rows), {}
        self._compute(self._runner, rows, self._asked)

    def GetState(self, layer: str) -> np.ndarray:
        """Of the latest `Fprop`: a row for each case."""
        wanted = self._network.layer(layer)
        if not self._latest:
            raise ConvnetError(f"{wanted.label} has no state yet; call Fprop first.")
        if wanted not in self._states:
            self._compute(*self._latest, set())
        self._asked.add(wanted)
        return self._states[wanted].copy()

    def GetLayerNames(self) -> list[str]:
        return list(self._network.layers)

    def GetNumDims(self, layer: str) -> int:
        return self._network.layer(layer).shape.size

    def _rows(self, array: Any) -> np.ndarray:
        if self._input.config.one_hot:
            return as_indices(array, self._input).copy()
        layer, rows = self._input, as_floats(array, "Fprop takes an array of numbers,").copy()
        if not rows.ndim or not rows.size or rows.size != len(rows) * layer.shape.size:
            raise ConvnetError(
                f"the input has the shape {rows.shape}, but {layer.label} takes one or more cases of "
                f"{layer.shape.size} values ({layer.shape}); the first axis must count them."
            )
        rows = as_finite_rows(rows, layer.shape.size)
        if self._normalizer:
            rows -= self._normalizer[0]
            rows /= self._normalizer[1]
        return rows

    def _compute(self, runner: Runner, rows: np.ndarray, wanted: set[Layer]) -> None:
        """All the layers, if none is `wanted`."""
        layers = tuple(layer for layer in self._network.layers.values() if layer in wanted or not wanted)
        states, first = {layer: np.empty((len(rows), layer.shape.size), np.float32) for layer in layers}, 0
        for arrays in runner.on_rows(Request(layers), rows):
            for state, array in zip(states.values(), arrays, strict=True):
                state[first : first + len(array)].reshape(array.shape)[...] = array
            first += len(arrays[0])
        self._states = states | self._states


def LockGPU(max_retries: int = 10) -> int:
    """Locks a free board until `FreeGPU` or the program's end, and runs on it. The CPU is board 0, with no lock."""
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
    """Only a lock that this program took is freed."""
    if board in _locked:
        _locked.remove(board)
        gpu_lock2.free_lock(board)
