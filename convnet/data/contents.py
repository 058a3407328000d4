"""Finds what labeled data holds before there is a network for it: its task, its classes and its images."""

import os
import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from convnet.data.arrays import Arrays
from convnet.data.hdf5.rows import Hdf5Rows
from convnet.data.images.decoding import looks_like_image, upright_size
from convnet.data.images.listing import SUFFIXES, ImageTargets, find_targets
from convnet.data.images.pixel_arrays import BANDS
from convnet.data.labeled import Data, is_config
from convnet.data.masks.arrays import mask_sources
from convnet.data.masks.classes import are_gray_levels, classes_in
from convnet.data.masks.listing import find_pairs, holds_masks
from convnet.data.masks.survey import survey
from convnet.data.tables.class_names import given_class_names
from convnet.data.tables.numbers import read_table
from convnet.data.tables.reader import Columns
from convnet.data.targets import Targets, from_array, from_labels
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.schema import enum_name
from convnet.support.errors import ConvnetError, concerning
from convnet.support.tasks import CLASSIFICATION, REGRESSION, SEGMENTATION

MEASURED_IMAGES = 32


class Contents(NamedTuple):
    """Describes labeled data. A head for it has `outputs` units, whose `names` may not be known.

    `paths` has its image files, if it lists any.
    """

    task: str
    names: list[str]
    outputs: int
    samples: int
    paths: Sequence[str] = ()

    def named(self, given: object) -> "Contents":
        """Returns the contents with the user's class names, which name numbers from 0, or else give an order."""
        names = given_class_names(given, self.outputs)
        if len(set(names)) < len(names) or not names:
            raise ConvnetError("class_names must be a list of distinct names.")
        are_indices = all(name.isdecimal() and int(name) < len(names) for name in self.names)
        are_levels = self.task == SEGMENTATION and len(names) == self.outputs and are_gray_levels(self.names)
        if not ({*self.names} <= {*names} or are_indices or are_levels) or (
            not self.names and len(names) != self.outputs
        ):
            found = ", ".join(self.names[:8]) or f"{self.outputs} columns"
            raise ConvnetError(f"the {len(names)} class_names do not cover the data, which has {found}; list them all.")
        return self._replace(names=names, outputs=len(names))


def contents_of(
    data: Data, task: str | None, columns: Columns, inputs: Collection[str] = (), known: Sequence[str] = ()
) -> Contents:
    """Reads the data's targets. Without a `task`, they must make it clear. `inputs` name a data config's images."""
    if isinstance(data, Arrays):
        return _of_arrays(data, task)._replace(paths=data.paths)
    if data.is_file() and looks_like_image(str(data)):
        raise ConvnetError(f"{data} is one image; name a folder or a table of labeled images.")
    if task not in (None, SEGMENTATION) and data.is_dir() and has_masks(data):
        raise ConvnetError(f"'{data}' holds images with masks, which do not suit {task}; give --task segmentation.")
    if data.is_file() and is_config(data):
        return of_config(read_config(data, schema.DatasetConfig), str(data), task, inputs)
    return _of_listing(str(data), task, columns, known)


def has_masks(data: Data) -> bool:
    return _is_mask(next(iter(data.targets))) if isinstance(data, Arrays) else holds_masks(data)


def of_config(config: schema.DatasetConfig, origin: str, task: str | None, inputs: Collection[str]) -> Contents:
    images, targets = image_and_target_streams(config, origin, inputs)
    with concerning(origin):
        match kind := enum_name(targets, "data_type"):
            case "PHOTOS" | "MASKS":
                columns = Columns(
                    *(own or other for own, other in zip(*map(Columns.of, (targets, images)), strict=True))
                )
                return _of_listing(targets.file_pattern, task or (SEGMENTATION if kind == "MASKS" else None), columns)
            case "HDF5":
                rows = Hdf5Rows(targets)
                values = rows.read(np.arange(rows.count)).reshape(rows.count, *rows.row_shape)
            case "TXT":
                values = read_table(targets.file_pattern)
            case _:
                raise ConvnetError(f"a head cannot be made for {kind} targets; write a .pbtxt with its own output.")
        is_whole = bool(np.isfinite(values).all()) and not (values % 1).any()
        values = values.astype(np.int64) if is_whole else values
        found = _of_arrays(Arrays(np.zeros((len(values), 1), np.uint8), values, targets.file_pattern), task)
    if found.task != CLASSIFICATION:
        return found
    count = max(map(int, found.names)) + 1  # Such a stream's labels are the units' indices.
    return found._replace(names=[str(index) for index in range(count)], outputs=count)


def image_and_target_streams(
    config: schema.DatasetConfig, origin: str, inputs: Collection[str]
) -> tuple[schema.DataStreamConfig, schema.DataStreamConfig]:
    if len(config.data_config) != 2:
        raise ConvnetError(f"{origin} needs two streams for a model without a recipe: the images, and their targets.")
    images, targets = sorted(config.data_config, key=lambda s: (s.layer_name not in inputs, s.layer_name == "output"))
    return images, targets


def typical_size(data: Data, contents: Contents) -> tuple[int, int] | None:
    """Returns the median height and width of some of the images, if any can be read."""
    images = data.images if isinstance(data, Arrays) else contents.paths
    if isinstance(images, np.ndarray):
        is_channels_last = images.ndim == 3 or (images.dtype == np.uint8 and images.shape[-1] in BANDS)
        sides = images.shape[1:3] if is_channels_last else images.shape[2:]
        return (sides[0], sides[1]) if images.ndim in (3, 4) else None
    sizes = []
    for image in images[:: max(len(images) // MEASURED_IMAGES, 1)]:
        try:
            sizes.append(image.size if isinstance(image, Image.Image) else upright_size(str(image)))
        except Exception:  # A damaged file can make a decoder raise anything. It is reported later.
            continue
    widths, heights = zip(*sizes, strict=True) if sizes else ((), ())
    return (statistics.median_low(heights), statistics.median_low(widths)) if sizes else None


def _of_listing(origin: str, task: str | None, columns: Columns, known: Sequence[str] = ()) -> Contents:
    if task == SEGMENTATION or (task is None and holds_masks(origin)):
        pairs = find_pairs(origin, columns)
        names = classes_in(survey(origin, pairs.masks))
        return Contents(SEGMENTATION, names, len(names), len(pairs.images), pairs.images)
    found = find_targets(origin, columns, task, known)
    targets = found.targets if isinstance(found, ImageTargets) else from_labels(origin, found.labels)
    return _of_targets(targets)._replace(paths=found.paths)


def _of_arrays(data: Arrays, task: str | None) -> Contents:
    if task == SEGMENTATION or (task is None and has_masks(data)):
        names = classes_in(survey(data.name, mask_sources(data)))
        return Contents(SEGMENTATION, names, len(names), len(data.images))
    return _of_targets(from_array(f"the targets of {data.name}", data.targets, task))


def _is_mask(target: object) -> bool:
    if isinstance(target, str | os.PathLike):
        return os.path.splitext(target)[1].lower() in SUFFIXES and os.path.isfile(target)
    return isinstance(target, Image.Image) or np.ndim(np.asarray(target, object)) > 1


def _of_targets(targets: Targets) -> Contents:
    return Contents(targets.task, targets.names, targets.outputs, len(targets.values))


def check_trainable(contents: Contents, data: object) -> None:
    if contents.outputs < (2 if contents.task in (CLASSIFICATION, SEGMENTATION) else 1):
        found = f"only the class '{contents.names[0]}'" if contents.names else "no tags"
        raise ConvnetError(f"{data} has {found}, so there is nothing to learn; add images of another class.")
    if contents.task == REGRESSION and contents.samples < 2:
        raise ConvnetError(f"{data} has only one image, so there is nothing to learn; add more.")
