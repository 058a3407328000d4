"""Implements `convnet predict`."""

import contextlib
import json
from argparse import Namespace

import numpy as np

from convnet.cli.common import model_source
from convnet.data.tables.reader import Columns
from convnet.inference.image_inference import ImageInputs
from convnet.inference.mask_files import MaskFile
from convnet.inference.prediction import Prediction, predict_images
from convnet.support.terminal import say


def run(arguments: Namespace) -> None:
    images = ImageInputs(
        arguments.inputs, Columns.of(arguments), arguments.batch_size, arguments.ten_crop, arguments.skip_bad
    )
    options = arguments.device, arguments.layer, arguments.class_names, arguments.output, arguments.overwrite
    results = predict_images(model_source(arguments), images, *options)
    with contextlib.closing(results):
        for prediction in results:
            if isinstance(prediction, MaskFile):
                _show_mask(prediction, arguments.top, arguments.json)
            elif prediction.is_regression:
                _show_values(prediction, arguments.json)
            else:
                _show_classes(prediction, arguments.top, arguments.json)


def _show_classes(prediction: Prediction, top: int, as_json: bool) -> None:
    path, scores, names, _ = prediction
    best = np.argsort(-scores, kind="stable")[:top]
    rows = [(int(index), names[index] if names else f"class {index}", float(scores[index])) for index in best]
    if as_json:
        classes = [{"index": index, "name": name, "probability": round(score, 6)} for index, name, score in rows]
        say(json.dumps({"file": path, "classes": classes}))
    else:
        say(path, *(f"  {score:6.1%}  {name}" for _, name, score in rows))


def _show_mask(written: MaskFile, top: int, as_json: bool) -> None:
    """Prints where the mask is, and the classes that cover the most pixels."""
    path, mask, fractions, names = written
    largest = [int(index) for index in np.argsort(-fractions, kind="stable")[:top] if fractions[index]]
    rows = [(index, names[index] if names else f"class {index}", float(fractions[index])) for index in largest]
    if as_json:
        classes = [{"index": index, "name": name, "fraction": round(area, 6)} for index, name, area in rows]
        say(json.dumps({"file": path, "mask": str(mask), "classes": classes}))
    else:
        say(f"{path} -> {mask}", *(f"  {area:6.1%}  {name}" for _, name, area in rows))


def _show_values(prediction: Prediction, as_json: bool) -> None:
    """Prints every value, in the order of the units."""
    path, values, names, _ = prediction
    if as_json:
        shortest = [float(str(value)) for value in values]
        say(json.dumps({"file": path, "values": shortest} | ({"names": list(names)} if names else {})))
    else:
        labels = names or [f"value {index}" for index in range(len(values))]
        say(path, *(f"  {value:12.6g}  {label}" for value, label in zip(values, labels, strict=True)))
