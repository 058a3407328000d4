"""Reads every mask before the first step, to find its values and to check it against its image."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from convnet.data.images.decoding import explain
from convnet.data.images.formats.loading import Source, jpeg_header, load
from convnet.data.images.formats.samples import Samples
from convnet.data.images.views import Size
from convnet.data.masks.reading import WHITE, read_mask
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

MAX_THREADS, MAX_REMEMBERED_FILES = 16, 1 << 18
T = TypeVar("T")


class Stored(NamedTuple):
    """Describes a file's pixels as they are stored. Only a mask has `values`, and a palette's `colors` for them."""

    size: Size
    orientation: int
    values: frozenset[int] = frozenset()
    is_thresholded: bool = False
    colors: bytes = b""  # red, green and blue for each value, in ascending order of the values

    @property
    def upright_size(self) -> Size:
        return self.size[::-1] if 5 <= self.orientation <= 8 else self.size


class Values(NamedTuple):
    """Holds each value that the masks of `origin` have, with the first mask that has it. `near` is a mask's folder.

    `has_white_beside_class` says that some mask has both 255 and a value that is neither 0 nor 255.
    """

    origin: str
    examples: dict[int, str]
    has_white_beside_class: bool
    near: str = ""


def names_of(origin: str, sources: Sequence[Source], kind: str = "mask") -> list[str]:
    """Returns what messages call each source: its path, or its place among a program's arrays."""
    return [own if isinstance(own, str) else f"{kind} {at} (from 0) of {origin}" for at, own in enumerate(sources)]


def survey(origin: str, sources: Sequence[Source]) -> Values:
    """Returns the masks' values. A process reads each file once, unless it changes."""
    names, examples = names_of(origin, sources), dict[int, str]()
    for name, mask in zip(names, masks := _in_threads(_stored_mask, sources, names), strict=True):
        examples |= dict.fromkeys(mask.values - examples.keys(), name)
    _check_palettes(names, masks)
    blurred = [name for name, mask in zip(names, masks, strict=True) if mask.is_thresholded]
    if blurred and (others := examples.keys() - {0, 255}):
        raise ConvnetError(
            f"{blurred[0]} is black and white with blurred edges, but {examples[max(others)]} holds {max(others)}, "
            "which may be a class or a blend. Resize the original masks only by the nearest pixel, or threshold them."
        )
    is_beside = any(WHITE in mask.values and mask.values - {0, WHITE} for mask in masks)
    return Values(origin, examples, is_beside, os.path.dirname(os.path.abspath(names[0])) * isinstance(sources[0], str))


def orientations(origin: str, image_sources: Sequence[Source], sources: Sequence[Source], skips: bool) -> list[int]:
    """Returns the EXIF orientation that lays each mask on its upright image, or raises an error if none does.

    A mask without an orientation of its own is upright, unless the sizes show that the masks were drawn on the images'
    stored pixels. If the caller `skips` images that cannot be read, those are no error.
    """
    names, image_names = names_of(origin, sources), names_of(origin, image_sources, "image")
    masks = _in_threads(_stored_mask, sources, names)
    images = _in_threads(functools.partial(_stored_image, skips), image_sources)
    both = [(image or mask, mask) for image, mask in zip(images, masks, strict=True)]
    are_as_stored = any(mask.orientation == 1 and image.upright_size != mask.size == image.size for image, mask in both)
    found = []
    for (image, mask), image_name, name in zip(both, image_names, names, strict=True):
        follows = are_as_stored and mask.orientation == 1 and mask.size == image.size
        if not follows and mask.upright_size != image.upright_size:
            sizes = ["{1}x{0}".format(*own.upright_size) for own in (mask, image)]
            raise ConvnetError(
                f"{name} is {sizes[0]} pixels, but its image, {image_name}, is {sizes[1]}; check that they belong "
                "together, and resize the mask by the nearest pixel."
            )
        found.append(image.orientation if follows else mask.orientation)
    return found


def _check_palettes(names: Sequence[str], masks: Sequence[Stored]) -> None:
    """Refuses masks that each have a palette of their own, as PNG optimizers make them. Their indices are no classes.

    Such masks give one index several colors, and one color several indices. Either alone is harmless.
    """
    uses: dict[tuple[int, bytes], str] = {}
    for name, mask in zip(names, masks, strict=True):
        for at, index in enumerate(sorted(mask.values)[: len(mask.colors) // 3]):
            uses.setdefault((index, mask.colors[3 * at : 3 * at + 3]), name)
    counts, first = Counter(index for index, _ in uses), dict[bytes, int]()
    for (index, color), name in uses.items():
        other = first.setdefault(color, index)
        if other != index and max(counts[index], counts[other]) > 1 and uses[other, color] != name:
            raise ConvnetError(
                f"the color #{color.hex()} has the index {other} in the palette of {uses[other, color]}, but {index} "
                f"in that of {name}. Convert the masks to RGB if their colors are the classes, or give all one palette."
            )


def reading_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), MAX_THREADS), "convnet-masks")


def _in_threads(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    threads = reading_threads()
    try:
        return list(threads.map(function, *arguments))
    finally:
        threads.shutdown(cancel_futures=True)


def _stored_mask(source: Source, name: str) -> Stored:
    if not isinstance(source, str):
        return _described(source, name)
    try:
        status = os.stat(source)
    except OSError as error:
        raise ConvnetError(f"cannot read the mask {name}: {error.strerror}.") from None
    return _remembered(source, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(MAX_REMEMBERED_FILES)
def _remembered(path: str, stamp: object) -> Stored:
    return _described(path, path)


def _described(source: Source, name: str) -> Stored:
    codes, values, orientation, is_thresholded, palette = read_mask(source, name)
    colors = b"".join(palette[3 * index : 3 * index + 3] for index in values.tolist())
    return Stored((codes.shape[1], codes.shape[0]), orientation, frozenset(values.tolist()), is_thresholded, colors)


def _stored_image(skips: bool, source: Source) -> Stored | None:
    try:
        if isinstance(source, str) and (header := jpeg_header(source)):
            return Stored(*header)
        pixels, orientation, _ = load(source)
        return Stored(pixels.colors.shape[1::-1] if isinstance(pixels, Samples) else pixels.size, orientation)
    except Exception as error:  # A damaged file can make a decoder raise anything.
        if skips:
            return None
        raise ConvnetError(f"cannot read {source}: {explain(error)}. Fix it, or remove it and its mask.") from None
