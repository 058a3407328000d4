"""Turns a network's scores into class probabilities or regression values. `convnet predict` prints them."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.images.listing import find_images
from convnet.data.tables.class_names import read_class_names
from convnet.formats.pbtxt.heads import EMBEDDING, is_regression
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.logits import gives_logits
from convnet.formats.pbtxt.network import Network
from convnet.inference.image_inference import ImageInputs, run_on_images
from convnet.inference.mask_files import DEFAULT_FOLDER, MaskFile, write_masks
from convnet.inference.opening import ModelSource
from convnet.inference.runner import Request, mean_of_views
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn


class Prediction(NamedTuple):
    """Holds one image's class probabilities or, for a regression, its values. `names` may be empty."""

    path: str
    scores: np.ndarray
    names: Sequence[str]
    is_regression: bool


def predict_images(
    source: ModelSource,
    images: ImageInputs,
    device: str | None = None,
    layer_name: str | None = None,
    class_names: Path | None = None,
    folder: Path | None = None,
    overwrite: bool = False,
) -> Generator[Prediction | MaskFile, None, None]:
    """Yields a prediction per image, from the named layer or else the last output. Close it to stop the decoders.

    A segmentation's masks are written into `folder`, as are those of any other map of scores if a folder is given.
    """
    paths, opened = find_images(images.names, images.columns), source.open_on(device)
    if (output := opened.network.layer(layer_name) if layer_name else opened.network.last_output).has_masks or folder:
        if class_names:
            output.config.class_name[:] = read_class_names(class_names, max(output.shape.channels, 2))
        yield from write_masks(opened, output, paths, images, folder or DEFAULT_FOLDER, device, overwrite)
        return
    output = _scores_layer(opened.network, layer_name)
    if not class_names:
        source.name_classes(output)
    names = read_class_names(class_names, output.shape.size) if class_names else output.config.class_name
    are_values = _gives_values(opened.network, output, names)
    are_logits = not are_values and gives_logits(opened.network, output)
    request = Request((output,), ten_crop=images.ten_crop)
    with run_on_images(opened, device, request, paths, images) as batches:
        for batch, arrays in batches:
            if not arrays:
                continue
            scores = arrays[0].reshape(len(arrays[0]), -1)
            rows = mean_of_views(_softmax(scores) if are_logits else scores, request)
            for path, row in zip(batch.paths, rows, strict=True):
                yield Prediction(path, row, names, are_values)


def _scores_layer(network: Network, name: str | None) -> Layer:
    layer = network.last_output if name is None else network.layer(name)
    if name is None and network.outputs[1:]:
        others = ", ".join(f"'{other.name}'" for other in network.outputs if other is not layer)
        warn(f"the classes are taken from the output '{layer.name}'; --layer can name another, such as {others}.")
    if name is None and EMBEDDING in layer.config.alias:
        raise ConvnetError(
            f"{layer.label} is a backbone's embedding, not a score for each class; use `extract`, or give the model a "
            "head with `convnet import --classes`."
        )
    is_per_pixel = min(layer.shape[:2]) > 1 and not layer.has_softmax  # A layer's own softmax spans all its pixels.
    if is_per_pixel or (max(layer.shape[:2]) > 1 and (gives_logits(network, layer) or _gives_values(network, layer))):
        raise ConvnetError(
            f"{layer.label} is a map of {layer.shape}, not a score for each class; use `extract`. If it is a "
            "segmentation, name a folder for its masks with --output."
        )
    return layer


def _gives_values(network: Network, layer: Layer, names: Sequence[str] = ()) -> bool:
    """Returns whether the layer is or feeds only a regression, or is a single number that nothing marks as a logit."""
    if all(is_regression(output) for output in network.outputs if layer in network.behind([output])):
        return True
    is_scalar = layer.shape.size == 1 and layer.is_output and gives_logits(network, layer)
    return is_scalar and not (names or layer.config.HasField("loss_function"))


def _softmax(scores: np.ndarray) -> np.ndarray:
    """Returns each row's softmax or, for rows of one score, its sigmoid."""
    if scores.shape[1] == 1:
        return 0.5 + np.tanh(scores / 2) / 2
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
