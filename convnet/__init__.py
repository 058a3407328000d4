"""Trains convolutional networks and extracts their features.

The `convnet` command, `load`, `ConvnetError` and `convnet.builder` are public, and so are Toronto ConvNet's `ConvNet`,
`LockGPU` and `FreeGPU`.
"""

from convnet.support.exceptions import ConvnetError

TYPE_CHECKING = False  # The image decoders' processes import this package, and must start quickly.
if TYPE_CHECKING:
    import os
    from collections.abc import Mapping
    from typing import Any

    from convnet.inference.predictor import Predictor
    from convnet.toronto.python_class import ConvNet, FreeGPU, LockGPU

__all__ = ["ConvNet", "ConvnetError", "FreeGPU", "LockGPU", "load"]


def load(
    path: "str | os.PathLike[str]",
    weights: "str | os.PathLike[str] | None" = None,
    device: str | None = None,
    precision: str | None = None,
    *,
    input_size: int | tuple[int, int] | None = None,
    preprocessing: "Mapping[str, Any] | None" = None,
    engine: str | None = None,
    random_weights: bool = False,
) -> "Predictor":
    """Opens a .pbtxt, .onnx or Darknet .cfg file, or `hf:timm/NAME`. See docs/features.md.

    By default, `precision` is the one that a .pbtxt states, and "auto" for any other model: see docs/precision.md.
    """
    from cudamat.runtime.devices import open_in_background

    open_in_background(device := device and str(device))  # This overlaps the imports, and reading the model.
    import os
    from pathlib import Path

    from convnet.inference.opening import ModelSource
    from convnet.inference.predictor import Predictor

    checkpoint = Path(weights) if weights else None
    source = ModelSource(os.fspath(path), checkpoint, input_size, preprocessing, random_weights, precision, engine)
    return Predictor(source.open_on(device), device)


def __getattr__(name: str) -> "Any":
    """Imports Toronto ConvNet's names when they are first used."""
    if name not in __all__:
        raise AttributeError(f"module 'convnet' has no attribute '{name}'")
    from convnet.toronto import python_class

    return getattr(python_class, name)
