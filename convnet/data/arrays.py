"""Lets a data config's streams read the images and targets that a program holds in memory."""

import hashlib
import itertools
import math
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convnet.data.images.formats.loading import Source
from convnet.data.images.pixel_arrays import BANDS, as_images
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import takes_images
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import FLOAT32, UINT8

PREFIX = "convnet-arrays-"
IMAGE_FORMS = "a uint8 array, a float NCHW array, or a list of paths, Pillow images or uint8 arrays"

_alive: "weakref.WeakValueDictionary[str, Arrays]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class Arrays:
    """Holds `images` and their `targets`. For as long as it lives, a stream can name it by its `file_pattern`.

    `images` is an array of uint8 or floats, or else a list of paths and Pillow images. Messages call it `name`.
    """

    def __init__(self, images: Any, targets: Any, name: str = "the data") -> None:
        self.name, self.images, self.targets = name, _checked_images(images, name), targets
        is_single = isinstance(targets, str | bytes | os.PathLike) or getattr(targets, "ndim", 1) == 0
        if is_single or isinstance(targets, set | frozenset | Mapping) or not hasattr(targets, "__len__"):
            raise ConvnetError(f"the targets of {name} must be an array or a list, not {targets!r:.60}.")
        if len(targets) != len(self.images):
            raise ConvnetError(f"{name} has {len(self.images):,} images, but {len(targets):,} targets; give one each.")
        self.file_pattern = f"{PREFIX}{next(_numbers)}"
        _alive[self.file_pattern] = self

    def __str__(self) -> str:
        return self.name

    @property
    def are_floats(self) -> bool:
        return isinstance(self.images, np.ndarray) and self.images.dtype != np.uint8

    @property
    def paths(self) -> list[str]:
        """Returns the images if all are files, and otherwise an empty list."""
        are_files = isinstance(self.images, list) and all(isinstance(image, str) for image in self.images)
        return list(map(str, self.images)) if are_files else []

    def are_decoded_for(self, layer: Layer) -> bool:
        """Returns whether the images are resized as files are. Otherwise their rows reach the layer one to one."""
        return not isinstance(self.images, np.ndarray) or (takes_images(layer) and not self.are_floats)

    def sources(self, layer: Layer) -> Sequence[Source]:
        """Returns each image as a path or a Pillow image."""
        if not isinstance(self.images, np.ndarray):
            return self.images
        pixels, own = self.images, layer.shape.channels_first
        if pixels.shape[1:] in (own, (layer.shape.size,)):
            pixels = np.moveaxis(pixels.reshape(len(pixels), *own), 1, 3)
        elif pixels.ndim == 3:
            pixels = pixels[..., None]
        elif pixels.ndim == 4 and pixels.shape[3] not in BANDS:
            pixels = np.moveaxis(pixels, 1, 3)
        if pixels.ndim != 4 or pixels.shape[3] not in BANDS:
            raise ConvnetError(
                f"the images of {self.name} have the shape {self.images.shape}; give (N, H, W), (N, H, W, C) or "
                "(N, C, H, W), with up to 4 channels."
            )
        return _LazyImages(pixels)


class ArrayRows:
    """Gives an input layer the rows of an array, which must have the layer's shape."""

    def __init__(self, arrays: Arrays, layer: Layer) -> None:
        values, own = np.asarray(arrays.images), layer.shape.channels_first
        self.name, self.dtype = f"the images of {arrays.name}", UINT8 if values.dtype == np.uint8 else FLOAT32
        if self.dtype is UINT8 and values.shape[1:] == tuple(layer.shape) != own:
            values = np.moveaxis(values, 3, 1)
        fitting = own, (layer.shape.size,), (layer.frames, *layer.frame.channels_first), own[1:] * (own[0] == 1)
        if values.shape[1:] not in fitting:
            remedy = "resize them, or give uint8 images, which are resized for you"
            if values.ndim == 4 and values.shape[3] == own[0] != values.shape[1]:
                remedy = "move the channels first, with images.transpose(0, 3, 1, 2)"
            raise ConvnetError(
                f"{self.name} have the shape {values.shape}, but {layer.label} takes (N, {', '.join(map(str, own))}); "
                f"{remedy}."
            )
        self._values, self.count, self.width = values, len(values), layer.shape.size
        self.row_shape = [self.width]

    def read(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self._values[rows].reshape(len(rows), self.width).astype(self.dtype.storage, copy=False)


def arrays_named(file_pattern: str) -> Arrays | None:
    """Returns the arrays that a stream names, or None if it names a file. A saved run puts a folder before the name."""
    if not (name := os.path.basename(file_pattern)).startswith(PREFIX) or os.path.exists(file_pattern):
        return None
    if name not in _alive:
        raise ConvnetError("its data was a program's arrays, which were not saved; give the data again.")
    return _alive[name]


def numbered(count: int) -> list[str]:
    """Returns names for images that have no files."""
    return [f"image {index} (from 0)" for index in range(count)]


def digest_of(image: Source) -> bytes:
    if not isinstance(image, Image.Image):
        return hashlib.sha256(Path(image).read_bytes()).digest()
    return hashlib.sha256(repr((image.mode, image.size)).encode() + image.tobytes()).digest()


class _LazyImages(Sequence[Source]):
    """Presents an (N, H, W, bands) array as Pillow images, without copying it all."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels

    def __len__(self) -> int:
        return len(self._pixels)

    def __getitem__(self, index: Any) -> Any:
        return as_images(self._pixels[index][None])[0]


def _checked_images(images: Any, name: str) -> np.ndarray | list[Source]:
    if isinstance(images, str | os.PathLike | Image.Image) or not hasattr(images, "__iter__"):
        raise ConvnetError(f"the images of {name} must be {IMAGE_FORMS}, not {images!r:.60}.")
    if isinstance(images, set | frozenset):
        raise ConvnetError(f"the images of {name} are a set, which has no order; list them in the targets' order.")
    if not hasattr(images, "__array__") or np.asarray(images).dtype.kind in "OUT":
        items = list(images)
        if not any(map(_is_float_sample, items[:1])):
            if not items:
                raise ConvnetError(f"{name} has no images.")
            return [_as_source(item, f"image {index} (from 0) of {name}") for index, item in enumerate(items)]
        if len(shapes := sorted({np.shape(item) for item in items})) > 1:
            raise ConvnetError(f"the float images of {name} have the shapes {shapes[0]} and {shapes[1]}; resize them.")
        images = items
    values = np.asarray(images)
    if values.dtype != np.uint8 and values.dtype.kind != "f":
        raise ConvnetError(
            f"the images of {name} hold {values.dtype}. Convert them to uint8 if they are pixels from 0 to 255, which "
            "get the model's preprocessing, or to float32 if they are to reach the network as they are."
        )
    if values.ndim < 2 or not values.size:
        raise ConvnetError(f"the images of {name} have the shape {values.shape}; give a row for each sample.")
    if values.dtype.kind == "f" and (bad := next(_not_finite(values), None)) is not None:
        raise ConvnetError(f"image {bad} (from 0) of {name} holds NaN or infinite values; fix it.")
    return values


def _is_float_sample(item: Any) -> bool:
    return not isinstance(item, str | os.PathLike | Image.Image) and np.asarray(item).dtype.kind == "f"


def _not_finite(values: np.ndarray) -> Iterator[int]:
    step = max((1 << 22) // math.prod(values.shape[1:]), 1)
    for first in range(0, len(values), step):
        block = values[first : first + step]
        yield from (first + np.flatnonzero(~np.isfinite(block.reshape(len(block), -1)).all(axis=1))).tolist()


def _as_source(item: Any, name: str) -> Source:
    if isinstance(item, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(item)):
            raise ConvnetError(
                f"{name} is '{path}', but there is no such file (the working directory is {os.getcwd()})."
            )
        return str(path)
    if isinstance(item, Image.Image):
        try:
            item.load()  # Several threads will read it.
        except (OSError, ValueError, AssertionError, AttributeError) as error:
            raise ConvnetError(f"{name} cannot be read, or its file was closed ({error}); give its path.") from None
        return item
    pixels = np.atleast_3d(item)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or not pixels.size or {*BANDS}.isdisjoint(pixels.shape[::2]):
        raise ConvnetError(f"{name} is {pixels.dtype} of the shape {np.shape(item)}; the images must be {IMAGE_FORMS}.")
    return as_images((pixels if pixels.shape[2] in BANDS else np.moveaxis(pixels, 0, 2))[None])[0]
