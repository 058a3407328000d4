"""Supplies a network's tensors under their source's names: from safetensors files, or drawn at random."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from convnet.formats.hub.files import require
from convnet.support.errors import ConvnetError

MISMATCH = "the weights do not belong to the architecture in config.json."
FLOATS = ("F64", "F32", "F16", "BF16")
WRAPPER = "timm_model."  # transformers may put this before the names when it saves a model of timm.
Sizes = tuple[int, ...]


class Tensors(Protocol):
    """Supplies tensors. What a checkpoint shows, such as its number of classes, overrides the `expected` answer."""

    def has(self, key: str, expected: bool) -> bool: ...

    def shape(self, key: str, expected: Sizes) -> Sizes: ...

    def take(self, key: str, shape: Sizes) -> np.ndarray: ...

    def ignore(self, *prefixes: str) -> None:
        """Marks the tensors whose names start with one of these as not needed."""


class StoredTensors:
    """Reads each tensor when it is taken, so that the parts of a checkpoint that are not needed cost nothing."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[str, tuple[Path, Any, str]] = {}
        for path in paths:
            with _reading(path):
                file = require("safetensors").safe_open(path, framework="numpy")
                self._files |= {key.removeprefix(WRAPPER): (path, file, key) for key in file.keys()}  # noqa: SIM118
        self._unused = {key for key in self._files if not key.endswith("num_batches_tracked")}

    def has(self, key: str, expected: bool) -> bool:
        return key in self._files

    def shape(self, key: str, expected: Sizes) -> Sizes:
        shape = tuple(self._header(key).get_shape()) if key in self._files else ()
        return shape if len(shape) == len(expected) and all(shape) else expected

    def take(self, key: str, shape: Sizes) -> np.ndarray:
        """Returns a tensor of that shape. Axes of size 1 do not count, so a matrix may serve as 1x1 filters."""
        if key not in self._files:
            raise ConvnetError(f"there is no tensor '{key}'; {MISMATCH}")
        path, file, stored_key = self._files[key]
        kind, stored = (header := self._header(key)).get_dtype(), tuple(header.get_shape())
        if kind not in FLOATS:
            raise ConvnetError(f"'{key}' in {path} holds {kind}; quantized weights are not supported.")
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            raise ConvnetError(
                f"in '{key.rpartition('.')[0] or key}', the tensor '{key}' has the shape {stored}, where {shape} is "
                f"needed; {MISMATCH}"
            )
        if kind == "BF16":
            importlib.import_module("ml_dtypes")  # The import registers that type with NumPy.
        self._unused.discard(key)
        with _reading(path), np.errstate(over="ignore"):
            return np.asarray(file.get_tensor(stored_key), np.float32).reshape(shape)

    def ignore(self, *prefixes: str) -> None:
        self._unused = {key for key in self._unused if not key.startswith(prefixes)}

    def check_all_used(self) -> None:
        if self._unused:
            raise ConvnetError(f"the tensor '{min(self._unused)}' has no place in the network; {MISMATCH}")

    def _header(self, key: str) -> Any:
        _, file, stored_key = self._files[key]
        return file.get_slice(stored_key)


class RandomTensors:
    """Draws tensors at scales that keep the activations of a deep network within the range of float16."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def has(self, key: str, expected: bool) -> bool:
        return expected

    def shape(self, key: str, expected: Sizes) -> Sizes:
        return expected

    def take(self, key: str, shape: Sizes) -> np.ndarray:
        values = self._rng.random(shape, np.float32) - 0.5
        if key.endswith("weight") and len(shape) > 1:
            return values * math.sqrt(12 / math.prod(shape[1:]))  # The variance is 1 / fan-in.
        return values * 0.2 + key.endswith(("weight", "running_var", "gamma", "lambda1"))

    def ignore(self, *prefixes: str) -> None:
        pass


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (require("safetensors").SafetensorError, OSError) as error:
        raise ConvnetError(f"{path} is damaged or truncated ({error}); delete it, and get it again.") from None
