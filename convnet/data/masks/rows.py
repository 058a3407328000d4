"""Gives a PIXEL_SOFTMAX layer its masks as bytes, from files or from the rows of any stored stream."""

import threading
from collections.abc import Sequence

import numpy as np
from PIL import Image

from convnet.data.arrays import Arrays, digest_of
from convnet.data.images.decoding import Extent
from convnet.data.images.formats.loading import Source
from convnet.data.images.rows import ImageRows, short_path
from convnet.data.masks.arrays import MaskArray, mask_sources
from convnet.data.masks.classes import indices_for
from convnet.data.masks.reading import WHITE, distinct, read_mask, upright
from convnet.data.masks.survey import Values, names_of, orientations, reading_threads, survey
from convnet.data.rows import Chunk, Rows, location_of
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from cudamat.ops.pixel_loss import IGNORED
from cudamat.runtime.dtypes import UINT8

MAX_KEPT_BYTES = 1 << 30  # of decoded masks, on the host
SCANNED_VALUES = 1 << 24  # at a time
MAX_VALUE = 65535


class MaskRows:
    """Takes from each mask the region that `images` take from its image. Masks that are cropped at random are kept."""

    dtype = UINT8

    def __init__(
        self, origin: str, masks: Sequence[Source], images: ImageRows, layer: Layer, is_for_training: bool
    ) -> None:
        (height, width, _), self._images = layer.shape, images
        if images.row_shape[1:] != [height, width]:
            raise ConvnetError(
                f"{layer.label} is {height}x{width} pixels, but the images are {images.row_shape[1]}x"
                f"{images.row_shape[2]}; pad the convolutions, or end the network with a resize edge."
            )
        if images.transform.stored_size:
            raise ConvnetError("masks cannot follow a preprocessing with a stored_size; remove that.")
        self._classes = ClassTable(indices_for(layer, survey(origin, masks), is_for_training))
        self._orientations = orientations(origin, getattr(images, "sources", images.paths), masks, images.skips)
        self.name, self.count, self._masks, self.paths = f"'{origin}'", len(masks), masks, names_of(origin, masks)
        self.row_shape, self.width, self.image_size = [height, width], height * width, (height, width)
        self._kept, self._room = dict[int, Image.Image](), MAX_KEPT_BYTES * images.is_random
        self._threads, self._lock = reading_threads(), threading.Lock()

    def decode(self, rows: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, list[int]]:
        values, seeds = np.empty((len(rows), self.width), np.uint8), self._images.seeds(len(rows), chunk)

        def fill(position: int) -> None:
            values[position] = np.frombuffer(self._view(self._whole(int(rows[position])), seeds[position]), np.uint8)

        # Cropping a mask takes less time than handing it to a thread.
        is_kept = all(row in self._kept for row in rows.tolist())
        list((map if is_kept else self._threads.map)(fill, range(len(rows))))
        return values, []

    def location(self, row: int) -> str:
        return short_path(self.paths[row])

    def keep(self, rows: np.ndarray) -> None:
        """Leaves out all other rows."""
        self.paths, self._orientations = [self.paths[row] for row in rows], [self._orientations[row] for row in rows]
        self._masks, self.count = [self._masks[row] for row in rows], len(rows)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _whole(self, row: int) -> Image.Image:
        if (mask := self._kept.get(row)) is None:
            indices = self._classes.apply(read_mask(self._masks[row], self.paths[row]).codes, self.paths[row])
            mask = upright(Image.fromarray(indices), self._orientations[row])
            with self._lock:
                if indices.size <= self._room and row not in self._kept:
                    self._kept[row], self._room = mask, self._room - indices.size
        return mask

    def _view(self, mask: Image.Image, seed: int) -> bytes:
        transform = self._images.transform
        (region,) = transform.regions(Extent(mask.size, *mask.size), seed)
        view = mask.resize(region.size, Image.Resampling.NEAREST, region.box)
        if region.size != transform.size:  # The rest is a letterbox's margin.
            view, inner = Image.new("L", transform.size, IGNORED), view
            view.paste(inner, region.offset)
        return view.tobytes()


class MemoryMaskRows(MaskRows):
    """Gives the masks that a program holds. Each of the `paths` only numbers one."""

    def digests(self) -> list[bytes]:
        return [*map(digest_of, self._masks)]


def array_masks(arrays: Arrays, opened: Sequence[Rows], layer: Layer, is_for_training: bool) -> Rows:
    """Returns the masks of a program's arrays. They follow its images if those are among the `opened` decoded rows."""
    masks = mask_sources(arrays)
    if images := next((rows for rows in opened if isinstance(rows, ImageRows)), None):
        kind = MaskRows if all(isinstance(mask, str) for mask in masks) else MemoryMaskRows
        return kind(arrays.name, masks, images, layer, is_for_training)
    return MaskArray(arrays.name, masks, layer)


class StoredMasks:
    """Reads all of a stored stream's masks once, so that their values are checked and mean what those of files do."""

    dtype = UINT8

    def __init__(self, rows: Rows, layer: Layer, is_for_training: bool) -> None:
        self._rows, self.name, self.count = rows, rows.name, rows.count
        self.width, self.row_shape = rows.width, rows.row_shape
        examples, is_beside, step = dict[int, str](), False, max(SCANNED_VALUES // rows.width, 1)
        for first in range(0, self.count, step):
            masks = self._stored(np.arange(first, min(first + step, self.count)))
            for value in (value for value in distinct(masks).tolist() if value not in examples):
                is_found = np.isnan(masks) if np.isnan(value) else masks == value
                where = location_of(rows, first + int(is_found.any(axis=1).argmax()))
                if not (0 <= value <= MAX_VALUE and value == int(value)):
                    raise ConvnetError(
                        f"{where} holds {value:g}, but {layer.label} needs a class index for each pixel, or 255 for a "
                        "pixel that is ignored."
                    )
                examples[int(value)] = where
            if WHITE in examples and not is_beside:
                with_white = masks[(masks == WHITE).any(axis=1)]
                is_beside = bool(((with_white != 0) & (with_white != WHITE)).any())
        values = Values(rows.name.strip("'"), examples, is_beside)
        self._classes = ClassTable(indices_for(layer, values, is_for_training))

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._classes.apply(self._stored(rows), self.name)

    def location(self, row: int) -> str:
        return location_of(self._rows, row)

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return self._rows.read(rows)  # type: ignore[attr-defined]


class ClassTable:
    """Turns the values of masks into bytes, given the class of each value."""

    def __init__(self, indices: dict[int, int]) -> None:
        self._codes = np.array(sorted(indices))
        self._indices = np.array([indices[code] for code in self._codes.tolist()], np.uint8)
        self._is_identity = np.array_equal(self._codes, self._indices)

    def apply(self, codes: np.ndarray, name: str) -> np.ndarray:
        if self._is_identity and codes.dtype == np.uint8:
            return codes
        flat = codes.ravel()  # Each run of equal pixels is looked up once.
        starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        places = np.searchsorted(self._codes, flat[starts]).clip(max=len(self._codes) - 1)
        if (self._codes[places] != flat[starts]).any():
            raise ConvnetError(f"{name} has changed since it was checked; start again.")
        return np.repeat(self._indices[places], np.diff(starts, append=flat.size)).reshape(codes.shape)
