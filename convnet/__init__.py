"""Trains convolutional networks and extracts their features.

`load` and `train` return a `Predictor`, and `convnet.builder.Builder` writes networks. `ConvNet`, `LockGPU`, `FreeGPU`
and `perf_stats` are Toronto ConvNet's interface. No other module is public.

The logger `convnet` gets warnings at `WARNING`, and notes, such as which run's weights are used, at `INFO`. Its child
`convnet.progress` gets progress lines at `INFO`. A program without a logging handler sees the warnings and notes on
standard error; once it has a handler, only its handlers get them. `logging.getLogger("convnet").setLevel("WARNING")`
hides the notes. The logger `cudamat` warns of a fallback to the CPU, and of a kernel cache that cannot be written.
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
    """Opens a network with its weights, and returns a `Predictor`. See docs/guides/features.md.

    - `path` is `hf:OWNER/NAME`, `hf:FOLDER`, an .onnx, .pbtxt or Darknet .cfg file, or a run's folder.
    - `weights` is a checkpoint, a folder of runs, or Darknet's .weights file. A .pbtxt has its newest finished run by
      default, and is refused if it has none.
    - `device` is "cpu", "cuda" or "cuda:N". The default is `CUDAMAT_DEVICE`, else the first GPU, else the CPU.
    - `precision` is "auto", "float32", "tf32", "bfloat16" or "float16". The default is a .pbtxt's own, and "auto" for
      any other model. See docs/guides/precision.md.
    - `input_size` is a side, or a height and a width, at which to run the network.
    - `preprocessing` overrides the model's own. It is a dict of the fields of the schema's `Preprocessing`, and may
      name a preset, as in `{"preset": "imagenet"}`.
    - `engine` is "native", "cudnn" or "auto". See docs/guides/engines.md.
    - `random_weights` uses the weights that training would start from.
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
    """Trains a model, and returns a `Predictor` with the weights that validated best. See docs/guides/fine-tuning.md.

    - `model` is whatever `load` takes, or a `Builder`.
    - `data` and `valid` are each a folder, a table, a data config or `(images, targets)`. Without `valid`, the default
      recipe holds out a tenth of `data`.
    - `task` is "classification", "multilabel", "regression" or "segmentation". By default the model's output or the
      data must make it clear.
    - `epochs`, `batch_size`, `lr` and `input_size` override the model's own settings, or the default recipe.
    - `output` is the run's folder. The same call with the same `output` resumes an interrupted run. Arrays are not
      saved, so resuming needs them again.

    `images` is a uint8 array with its channels first, last or absent, or a list of paths, Pillow images or uint8
    arrays. Those may have any size, and get the model's preprocessing. A float NCHW array reaches the network as it is,
    and is not cropped. If it holds plain pixels, from 0 to 1 or to 255, the trained model and its export scale images
    likewise. If its scale is unknown and cannot be the model's, they take only floats.

    Without `task`, the `targets` decide it:

    - Classification: strings or booleans; integers that repeat and run from 0 or 1 without a gap; or one-hot rows.
    - Multi-label: a list of strings for each image, or other rows of 0 and 1.
    - Regression: (N,) or (N, outputs) floats, some of which are not whole.
    - Segmentation: (N, H, W) class indices, or a list of masks as arrays, Pillow images or paths.
    - Other whole numbers, lists of class indices, and strings that look like joined tags or real values need `task`.

    These `options` mean what the flags of `convnet train` mean, so `hold_out=0.2` is `--hold-out 0.2`. See
    docs/reference/commands.md.

    - Augmentation: `flip`, `min_crop_area`, `color_jitter`, `trivial_augment`, `random_erasing`, `mixup`, `cutmix` and
      `mix_probability`.
    - Optimization: `weight_decay`, `label_smoothing`, `class_weights`, `layer_decay`, `ema_decay`, `accumulate_steps`,
      `early_stopping`, `freeze`, `max_iter` and `seed`. `freeze` is True or a layer's name, and `class_weights` may
      also be a dict by class name.
    - Data: `hold_out`, `image_column`, `label_column`, `bit_depth` and `skip_bad`.
    - The run: `weights`, `device`, `precision`, `engine`, `deterministic`, `no_fuse`, `resume` and
      `allow_changed_data`. Without `output`, `resume=True` takes the model's newest folder.

    Three more exist only here:

    - `class_names` orders the classes, or names the numbers from 0, an array's columns, or the ascending values of
      masks. It is a list, a file of names, or a dict of names and indices such as torchvision's `class_to_idx`.
    - `preprocessing` is as for `load`.
    - `verbose=False` hides the progress bar, and sends the log's lines to the logger `convnet.progress`.

    A mistake in the arguments or the data raises `ConvnetError` before the first step, although damage inside a JPEG or
    PNG file shows only when it is decoded. Ctrl-C, or a notebook's interrupt, saves the run and then raises
    `KeyboardInterrupt`. A call outside the main thread gets no signals, and relies on the periodic saves.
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
