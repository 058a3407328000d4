"""Writes a model of any format as a .pbtxt and a checkpoint, ready to fine-tune. `convnet import` calls it."""

import os
from pathlib import Path
from typing import NamedTuple

from convnet.data.images.listing import find_labeled
from convnet.data.images.preprocessing import transform_for
from convnet.data.masks.listing import refuse_masks
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats import checkpoint
from convnet.formats.draft import Imported, plain_name
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.new_head import with_new_head
from convnet.formats.pbtxt.preprocessing import is_image, mark_unknown, states_scale, statistics_for, takes_images
from convnet.formats.pbtxt.writer import model_text, set_from
from convnet.inference.input_preprocessing import knows_scale, require_scale
from convnet.inference.opening import ModelSource
from convnet.ir.weights import Weights
from convnet.support.atomic import writing_hdf5
from convnet.support.errors import ConvnetError, concerning
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.training import fine_tuning

MAX_CLASSES = 1_000_000


class ImportResult(NamedTuple):
    network: Network
    model: Path
    checkpoint: Path


def import_model(
    source: ModelSource,
    output: Path | None = None,
    classes: int | str | None = None,
    freeze: str | None = None,
    columns: Columns = DETECTED,
    overwrite: bool = False,
) -> ImportResult:
    """Writes the model to `output`, and its weights beside it.

    `classes` asks for a new head: it is a count, or a folder or table of labeled images. `freeze` names the last layer
    that must not learn, and "" freezes all but the head.
    """
    count, names = (0, []) if classes is None else _count_classes(classes, columns)
    opened = source.open()
    model_path = output or Path(f"{plain_name(opened.network.model.name)}.pbtxt")
    weights_path = model_path.with_suffix(".h5")
    inputs = [*source.files(opened), classes if isinstance(classes, str) else None]
    guard = OverwriteGuard("import", [model_path, weights_path], overwrite, inputs)
    with concerning(source.name):
        _check_preprocessing(opened, has_new_head=bool(count), trains_on_images=bool(names))
        if not count:
            source.name_classes(opened.network.last_output)
        name, reference = plain_name(weights_path.stem), _reference_to(weights_path)
        network = fine_tuning.with_recipe(opened.network, opened.weights, name, reference)
        if count:
            network = with_new_head(network, count, names, fine_tuning.NEW_HEAD)
            set_from(network.model, {"precision": "BFLOAT16"})
        if freeze is not None:
            network = fine_tuning.freeze_up_to(network, freeze)
    _write(network, opened.weights, f"Imported from {source.name}", guard)
    return ImportResult(network, model_path, weights_path)


def _count_classes(classes: int | str, columns: Columns) -> tuple[int, list[str]]:
    """Returns the number of classes, and their names if they are known."""
    if isinstance(classes, int):
        count, names = classes, []
    else:
        with concerning("--classes"):
            refuse_masks(os.path.expanduser(classes))
            count = len(names := find_labeled(os.path.expanduser(classes), columns).classes)
    if not 2 <= count <= MAX_CLASSES:
        raise ConvnetError(f"--classes {classes}: a head needs from 2 to {MAX_CLASSES:,} classes, not {count:,}.")
    return count, names


def _check_preprocessing(opened: Imported, has_new_head: bool, trains_on_images: bool) -> None:
    for layer in opened.network.inputs:
        if trains_on_images:
            require_scale(opened, layer)
        elif has_new_head and is_image(layer) and not knows_scale(opened, layer):
            mark_unknown(layer)
        if states_scale(layer):  # These calls refuse overrides that do not fit the layer.
            statistics_for(layer, layer.config.preprocessing)
            if takes_images(layer):
                transform_for(layer, layer.config.preprocessing)


def _reference_to(weights: Path) -> str:
    """Returns the file's name without its folder, so that the model and its weights can be moved together."""
    return f"./{weights.name}" if weights.name.startswith("~") else weights.name


def _write(network: Network, source: Weights, comment: str, guard: OverwriteGuard) -> None:
    weights = fine_tuning.inherited_weights(network, source)
    with guard.replacing() as (text, raw):
        text.write(model_text(network.model, comment).encode(errors="replace"))
        with writing_hdf5(raw) as file:
            checkpoint.write_weights(file, weights)
