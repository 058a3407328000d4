"""Writes a starter network and its data configs for a set of labeled images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from convnet.data.images.config import default_dataset, recordable
from convnet.data.images.decoding import looks_like_image
from convnet.data.images.listing import LabeledImages, find_labeled
from convnet.data.images.rows import default_batch_size
from convnet.data.masks.listing import refuse_masks
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.writer import message_text, model_text, set_from
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import log_progress, warn
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.training.starter import recipe
from convnet.training.starter.image_statistics import measure_images
from convnet.training.starter.splitting import hold_out, list_text, relative_to

CONFIGS, LISTS = ("net.pbtxt", "train.pbtxt", "valid.pbtxt"), ("train.txt", "valid.txt")
COMMENTS = (
    "A starter network, to edit. The schema explains every field; `convnet doctor` says where it is.",
    "Each image is cropped at random. Add `can_flip: true` to the input if mirror images keep their class.",
    "Validation scores the center of each image.",
)


class StarterProject(NamedTuple):
    files: list[Path]
    images: str  # the path of the training images, from the project's folder
    has_unreadable: bool


def write_project(
    folder: Path,
    images: str,
    valid_images: str | None = None,
    input_size: tuple[int, int] | None = None,
    bit_depth: int | None = None,
    columns: Columns = DETECTED,
    overwrite: bool = False,
) -> StarterProject:
    """Writes the configs into `folder`. Without `valid_images`, it also writes two lists that split the `images`."""
    outputs = [folder / name for name in CONFIGS + LISTS * (not valid_images)]
    guard = OverwriteGuard("init", outputs, overwrite, [images, valid_images])
    train = _find(images, columns)
    classes, source = _classes_of(train), relative_to(folder, train.origin)
    if valid_images:
        valid, lists = _find(valid_images, columns, classes), []
        valid.indices(classes, len(classes))  # This refuses a class that the training images lack.
        patterns = [recordable(Path(relative_to(folder, split.origin))) for split in (train, valid)]
    else:
        (train, valid), patterns = hold_out(train), list(LISTS)
        lists = [list_text(split, folder) for split in (train, valid)]

    statistics, batch_size = measure_images(train.paths, bit_depth or 0), default_batch_size(len(train.paths))
    size = input_size or recipe.input_size_for(statistics)
    with concerning(f"a network for {len(classes):,} classes and {size[0]}x{size[1]} pixels"):
        network = Network(recipe.starter_model(classes, statistics, size))
    configs = [model_text(network.model, COMMENTS[0])]
    for pattern, comment, is_for_training in zip(patterns, COMMENTS[1:], (True, False), strict=True):
        dataset = default_dataset(["input", "output"], is_for_training, pattern)
        dataset.batch_size = batch_size
        for stream in dataset.data_config if valid_images else ():  # Otherwise they read the lists written here.
            set_from(stream, {"image_column": columns.image or None, "label_column": columns.label or None})
        configs.append(f"# {comment}\n{message_text(dataset)}")
    with guard.replacing() as files:
        for file, text in zip(files, configs + lists, strict=True):
            file.write(text.encode())

    for path, reason in statistics.unreadable.items():
        warn(f"cannot read {path}: {reason}.")
    log_progress(
        f"Found {len(classes):,} classes: {len(train.paths):,} images to train on, and {len(valid.paths):,} to "
        f"validate on."
    )
    log_progress(f"The network takes {size[0]}x{size[1]} pixels, in {'color' if statistics.channels > 1 else 'gray'}.")
    return StarterProject(outputs, source, bool(statistics.unreadable))


def _find(name: str, columns: Columns, known: Sequence[str] = ()) -> LabeledImages:
    if os.path.isfile(name := os.path.expanduser(name)) and looks_like_image(name):
        raise ConvnetError(f"{name} is one image; name the folder that has a folder of images for each class.")
    refuse_masks(name)
    return find_labeled(name, columns, known)


def _classes_of(images: LabeledImages) -> list[str]:
    classes, origin = images.classes, images.origin
    is_nested = os.path.isdir(origin) and all(Path(path).parent.parent != Path(origin) for path in images.paths)
    if len(classes) < 2:
        remedy = f"name '{os.path.join(origin, classes[0])}' itself" if is_nested else "add the images of another"
        raise ConvnetError(f"'{origin}' has only the class '{classes[0]}', and two or more are needed; {remedy}.")
    return classes
