"""Reads the rows of IMAGE_RAW, CROPS and SLIDING_WINDOW streams, which crop them from a list of image files."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoding import explain, upright_size
from convnet.data.images.raw_transforms import (
    BoxTransform,
    Choice,
    Jitter,
    RawImageTransform,
    RawTransform,
    WindowTransform,
)
from convnet.data.images.rows import RowDecoder, short_path
from convnet.data.images.views import Size, view_count
from convnet.data.rows import Chunk
from convnet.data.sizes import DecodedRows, raw_image_size
from convnet.data.tables.boxes import read_sized_boxes, read_weighted_boxes
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from convnet.support.seeds import key_for
from cudamat.cpu.threads import usable_cores

# Each of these IMAGE_RAW fields picks a region of an image while it is decoded.
REGION_FIELDS = ("jitter_raw_image", "bbox_file", "avg10_full_image")


class ListedRows(DecodedRows):
    """Decodes rows from a list of images. A subclass gives `_start` each image's row count, and defines `_choice`."""

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, may_skip: bool) -> None:
        super().__init__(config, layer)
        self._size = self.image_size[::-1]
        self._skips, self._may_skip = may_skip and config.skip_bad, may_skip
        self.paths = read_paths(config.file_pattern, self._skips, Columns.of(config))
        self.bit_depth = checked_bit_depth(self.paths, layer.config.preprocessing.bit_depth)

    def decode(self, rows: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, list[int]]:
        """Returns the rows, and the positions of any that were skipped."""
        images = np.searchsorted(self._firsts, rows, "right") - 1
        parts = zip(images.tolist(), (rows - self._firsts[images]).tolist(), strict=True)
        return self._decoder.decode([(self.paths[image], self._choice(image, part, chunk)) for image, part in parts])

    def location(self, row: int) -> str:
        return short_path(self.paths[np.searchsorted(self._firsts, row, "right") - 1])

    def close(self) -> None:
        self._decoder.close()

    def _start(self, transform: RawTransform, counts: np.ndarray) -> None:
        self._firsts, self.count = np.cumsum(counts) - counts, int(counts.sum())
        transform = dataclasses.replace(transform, bit_depth=self.bit_depth)
        self._decoder = RowDecoder(transform, self.count, self._skips, ", or set skip_bad: true" * self._may_skip)

    def _choice(self, image: int, part: int, chunk: Chunk) -> object:
        """Returns the transform's argument for row number `part` of an image."""
        raise NotImplementedError


class RawImageRows(ListedRows):
    """Reads an IMAGE_RAW stream. A row's random choices depend only on the seed, stream, image and chunk."""

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, seed: int, may_skip: bool) -> None:
        super().__init__(config, layer, may_skip)
        self.key, self._boxes = (seed, "raw images", layer.name), None
        if config.bbox_file:
            self._boxes, self._stated_sizes = read_sized_boxes(config.bbox_file, self.paths)
            if len(self._stated_sizes) != len(self.paths):
                raise ConvnetError(
                    f"{config.bbox_file} has {len(self._stated_sizes)} lines of boxes, but {self.name} lists "
                    f"{len(self.paths)} images; give each one line."
                )
        self.is_random = config.jitter_raw_image or bool(self._boxes and self._boxes.counts.max() > 1)
        height, width = raw_image_size(config, layer)
        jitter = Jitter(config.min_scale, int(abs(config.random_rotate_max_angle))) if config.jitter_raw_image else None
        transform = RawImageTransform(
            self._size, self.channels, (width, height), jitter, _context(config), config.center_on_bbox
        )
        self._start(transform, np.full(len(self.paths), view_count(config.avg10_full_image)))

    def _choice(self, image: int, part: int, chunk: Chunk) -> Choice:
        seed = key_for(*self.key, image, int(chunk.number)) if self.is_random else 0
        boxes = self._boxes.of(image) if self._boxes else []
        if not boxes:
            return Choice(part, seed)
        return Choice(part, seed, boxes[seed % len(boxes)], tuple(self._stated_sizes[image].tolist()))


class CropRows(ListedRows):
    """Reads a CROPS stream, which has a row for each box."""

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, may_skip: bool) -> None:
        if not config.bbox_file:
            raise ConvnetError("CROPS need the boxes to crop; name their file in bbox_file.")
        super().__init__(config, layer, may_skip)
        self._boxes = read_weighted_boxes(config.bbox_file, self.paths)
        self._start(BoxTransform(self._size, self.channels, _context(config), config.warp_bbox), self._boxes.counts)

    def _choice(self, image: int, part: int, chunk: Chunk) -> object:
        return self._boxes.corners[self._boxes.firsts[image] + part].tolist()


class WindowRows(ListedRows):
    """Reads a SLIDING_WINDOW stream. An image whose size is unreadable is never skipped, as later rows would shift."""

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, may_skip: bool) -> None:
        if config.stride < 1:
            raise ConvnetError(f"stride is {config.stride}; it must be 1 or more.")
        super().__init__(config, layer, may_skip)
        with ThreadPoolExecutor(usable_cores()) as threads:
            sizes = np.array(list(threads.map(_read_size, self.paths)))
        self._stride, self._grids = config.stride, -(-sizes // config.stride)
        self._start(WindowTransform(self._size, self.channels), self._grids.prod(axis=1))

    def _choice(self, image: int, part: int, chunk: Chunk) -> Size:
        y, x = divmod(part, int(self._grids[image, 0]))
        return x * self._stride, y * self._stride


def _context(config: schema.DataStreamConfig) -> float:
    if config.context_factor <= 0:
        raise ConvnetError(f"context_factor is {config.context_factor:g}; it must be above 0.")
    return config.context_factor


def _read_size(path: str) -> Size:
    try:
        return upright_size(path)
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise ConvnetError(f"cannot read {path}: {explain(error)}. Fix or remove it.") from None
