"""Trains convolutional networks and extracts their features.

The `convnet` command, `load`, `train`, `ConvnetError` and `convnet.builder` are public, and so are Toronto ConvNet's
`ConvNet`, `LockGPU` and `FreeGPU`.
"""

from convnet.support.exceptions import ConvnetError

TYPE_CHECKING = False  # The image decoders' processes import this package, and must start quickly.
if TYPE_CHECKING:
    import os
    from collections.abc import Mapping
    from typing import Any

    from convnet.formats.pbtxt.builder import Builder
    from convnet.inference.predictor import Predictor
    from convnet.toronto.python_class import ConvNet, FreeGPU, LockGPU

__all__ = ["ConvNet", "ConvnetError", "FreeGPU", "LockGPU", "load", "train"]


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
    """Opens a .pbtxt, .onnx or Darknet .cfg file, a run's folder, or `hf:timm/NAME`. See docs/guides/features.md.

    By default, `precision` is the one that a .pbtxt states, and "auto" for others: see docs/guides/precision.md.
    """
    from cudamat.runtime.devices import open_in_background

    open_in_background(device := device and str(device))  # This overlaps the imports, and reading the model.
    import os
    from pathlib import Path

    from convnet.inference.opening import ModelSource
    from convnet.inference.predictor import Predictor

    checkpoint = Path(weights) if weights else None
    source = ModelSource(os.fspath(path), checkpoint, input_size, preprocessing, random_weights, precision, engine)
    return Predictor(source.open_on(device), device, source)


def train(
    model: "str | os.PathLike[str] | Builder",
    data: "Any" = None,
    valid: "Any" = None,
    *,
    task: str | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    input_size: int | tuple[int, int] | None = None,
    output: "str | os.PathLike[str] | None" = None,
    **options: "Any",
) -> "Predictor":
    """Trains a model, and returns it with the weights that validated best. See docs/guides/fine-tuning.md.

    `model` is whatever `load` takes, or a `Builder`. `data` and `valid` are each a folder, a table, a data config or
    `(images, targets)`. `task` is "classification", "multilabel", "regression" or "segmentation"; by default the data
    must make it clear. `output` is the run's folder. The same call with the same `output` resumes an interrupted run.

    The `options` are:

    - augmentation: flip, min_crop_area, color_jitter, trivial_augment, random_erasing, mixup, cutmix, mix_probability
    - optimization: weight_decay, label_smoothing, class_weights, layer_decay, ema_decay, accumulate_steps,
      early_stopping, freeze, max_iter, seed
    - data: hold_out, class_names, image_column, label_column, preprocessing, bit_depth, skip_bad
    - the run: weights, device, precision, engine, deterministic, resume, allow_changed_data, verbose
    """
    from cudamat.runtime.devices import open_in_background

    open_in_background(options.get("device") and str(options["device"]))  # This overlaps the imports.
    from convnet.training.python_call import train_from_python

    fixed = {"task": task, "epochs": epochs, "batch_size": batch_size, "lr": lr, "input_size": input_size}
    return train_from_python(model, data, valid, {**fixed, "output": output, **options})


def __getattr__(name: str) -> "Any":
    """Imports Toronto ConvNet's names when they are first used."""
    if name not in __all__:
        raise AttributeError(f"module 'convnet' has no attribute '{name}'")
    from convnet.toronto import python_class

    return getattr(python_class, name)
