"""Reads the rows of a PHOTOS stream: the images themselves, or their classes."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convnet.data.arrays import Arrays, digest_of, numbered
from convnet.data.device.rows import DeviceRows
from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoders import Decoders, Tasks
from convnet.data.images.device_jpeg.cache import ScanCache
from convnet.data.images.device_jpeg.choice import can_decode, suits_device
from convnet.data.images.device_jpeg.decoders import DeviceDecoders
from convnet.data.images.listing import LabeledImages, Listing
from convnet.data.images.preprocessing import transform_for
from convnet.data.images.transform import Transform
from convnet.data.rows import Chunk
from convnet.data.targets import TargetRows
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import TRAINING_REMEDY, states_scale, statistics_for, unknown_scale
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.seeds import generator_for
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.memory import Device

HDF5_FIELDS = ("dataset_name", "normalize", "pixelwise_normalize", "mean_file", "num_colors")
BATCH_SIZES, MIN_STEPS_PER_EPOCH = (64, 32, 16, 8), 8
MAX_CACHE_FRACTION = 0.5  # of the device memory that is free for this process


class RowDecoder:
    """Decodes about `count` rows in all. An unreadable image is an error or, with `skips`, a warning."""

    def __init__(self, transform: Transform, count: int, skips: bool, other_remedy: str = "") -> None:
        self._decoders, self._skips, self._other_remedy = Decoders(transform, count), skips, other_remedy
        self._reported: set[str] = set()
        self._close = weakref.finalize(self, self._decoders.close)

    def move_to(self, device: Device, paths: Sequence[str], is_reused: bool, ranks_on_device: int) -> bool:
        """Prepares for `decode_into`, and returns whether that is possible. It keeps reused files if they fit."""
        transform = self._decoders.transform
        if moves := suits_device(transform, paths, device.is_gpu) and can_decode(device, transform, ranks_on_device):
            budget = int(device.free_bytes() / ranks_on_device * MAX_CACHE_FRACTION)
            cache = ScanCache(device, paths if is_reused else (), budget)
            self._on_device = DeviceDecoders(device, self._decoders, len(paths), cache, ranks_on_device)
            self._close.detach()
            self._close = weakref.finalize(self, self._on_device.close)
        return moves

    def move_back(self) -> None:
        """Ends the use of `decode_into`, and frees its device memory."""
        self._on_device.release()

    def close(self) -> None:
        self._close()

    def decode(self, images: Tasks) -> tuple[np.ndarray, list[int]]:
        """Returns the images' rows, and the positions of any that were skipped."""
        pixels, problems = self._decoders.submit(images).result()
        return pixels, self._skipped(images, problems)

    def decode_into(self, out: DeviceRows, images: Tasks) -> list[int]:
        """Writes the images' rows, and returns the positions of any that were skipped."""
        return self._skipped(images, self._on_device.submit(images, out).result()[1])

    def _skipped(self, images: Tasks, problems: dict[int, str]) -> list[int]:
        for position, problem in problems.items():
            path = str(images[position][0])
            if not self._skips:
                raise ConvnetError(f"cannot read {path}: {problem}. Fix or remove it{self._other_remedy}.")
            if path not in self._reported:
                self._reported.add(path)
                warn(f"skipped {path}: {problem}.")
        return list(problems)


class ImageRows:
    """Gives an input layer its images, which are decoded again each time that they are read."""

    dtype = UINT8

    def __init__(
        self, config: schema.DataStreamConfig, images: Listing, layer: Layer, seed: int, may_skip: bool
    ) -> None:
        for field, _ in config.ListFields():
            if field.name in HDF5_FIELDS or "image_size" in field.name:
                raise ConvnetError(f"PHOTOS take no {field.name}; use the `preprocessing` of {layer.label}.")
        if config.is_sequence:
            raise ConvnetError("PHOTOS make no sequences; use IMAGE_RAW for the frames, and TXT for their labels.")
        if not 0 < config.min_crop_area <= 1:
            raise ConvnetError(f"min_crop_area is {config.min_crop_area:g}; it must be above 0, and at most 1.")
        settings = layer.config.preprocessing
        transform = transform_for(layer, settings, min_area=config.random_resized_crop * config.min_crop_area)
        if settings.unknown_scale and not states_scale(layer):
            raise unknown_scale(layer, TRAINING_REMEDY)
        self.statistics = statistics_for(layer, settings)
        self.bit_depth = checked_bit_depth(images.paths, settings.bit_depth)
        self.name, self.count = f"'{images.origin}'", len(images.paths)
        self.row_shape = list(layer.shape.channels_first)
        self.width = layer.shape.size
        self.paths, self._seed, self.is_random = images.paths, seed, config.random_resized_crop
        self.transform, self.skips = transform, may_skip and config.skip_bad
        self._decoder = RowDecoder(transform, self.count, self.skips, ", or use --skip-bad" * may_skip)
        self.close, self.move_back = self._decoder.close, self._decoder.move_back

    def decode(self, rows: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, list[int]]:
        """Returns the rows, and the positions of any that were skipped. Each `chunk` has other random crops."""
        return self._decoder.decode(self._tasks(rows, chunk))

    def move_to(self, device: Device, is_reused: bool, ranks_on_device: int) -> bool:
        return self._decoder.move_to(device, self.paths, is_reused, ranks_on_device)

    def decode_into(self, out: DeviceRows, rows: np.ndarray, chunk: Chunk) -> list[int]:
        return self._decoder.decode_into(out, self._tasks(rows, chunk))

    def seeds(self, count: int, chunk: Chunk) -> list[int]:
        """Returns the seeds of the random crops of the `count` rows that are read from a chunk."""
        positions = np.arange(count) if chunk.positions is None else chunk.positions
        # The label "photo crops" is part of the seed, so resuming a saved run depends on it.
        draws = generator_for(self._seed, "photo crops", chunk.number).integers(
            2**62, size=positions.max(initial=0) + 1
        )
        return draws[positions].tolist()

    def _tasks(self, rows: np.ndarray, chunk: Chunk) -> Tasks:
        return [(self.paths[row], seed) for row, seed in zip(rows.tolist(), self.seeds(len(rows), chunk), strict=True)]

    def location(self, row: int) -> str:
        return short_path(self.paths[row])

    def keep(self, rows: np.ndarray) -> None:
        self.paths, self.count = [self.paths[row] for row in rows], len(rows)


class MemoryImageRows(ImageRows):
    """Gives an input layer the images that a program holds. Each of the `paths` only numbers one of the `sources`."""

    def __init__(
        self, config: schema.DataStreamConfig, arrays: Arrays, layer: Layer, seed: int, may_skip: bool
    ) -> None:
        self.sources = arrays.sources(layer)
        super().__init__(config, LabeledImages(arrays.name, numbered(len(self.sources)), []), layer, seed, may_skip)
        self.name, self._indices = f"the images of {arrays.name}", {path: at for at, path in enumerate(self.paths)}
        self.bit_depth = checked_bit_depth(self.sources, layer.config.preprocessing.bit_depth)

    def move_to(self, device: Device, is_reused: bool, ranks_on_device: int) -> bool:
        return False

    def digests(self) -> list[bytes]:
        return [digest_of(self.sources[self._indices[path]]) for path in self.paths]

    def _tasks(self, rows: np.ndarray, chunk: Chunk) -> Tasks:
        return [(self.sources[self._indices[str(path)]], seed) for path, seed in super()._tasks(rows, chunk)]


def class_rows(images: LabeledImages, layer: Layer, is_for_training: bool) -> TargetRows:
    """Returns each image's class index for an output layer.

    Training records the classes in a layer that has no names, so that all other data is numbered alike.
    """
    if not layer.has_labels:
        raise ConvnetError(
            f"{layer.label} is not SOFTMAX, so it cannot learn the images' classes; "
            "`convnet import --classes` gives a network a head that can."
        )
    names, units = layer.config.class_name, layer.shape.size
    if is_for_training and not (names or images.is_numbered_below(units)):
        if len(classes := images.classes) != units:
            raise ConvnetError(
                f"'{images.origin}' has {len(classes)} classes, but {layer.label} has {units} units; change its "
                "num_channels, give each unit a class_name, or make a new head with `convnet import --classes`."
            )
        names.extend(classes)
    return TargetRows(f"'{images.origin}'", np.array(images.indices(names, units)))


def short_path(path: str) -> str:
    """Returns a file's name with its folder, which often names its class."""
    return os.path.join(*Path(path).parts[-2:])


def default_batch_size(samples: int) -> int:
    """Returns the default batch size. It is smaller for few samples, so that an epoch still has several steps."""
    return next((size for size in BATCH_SIZES if size * MIN_STEPS_PER_EPOCH <= samples), min(BATCH_SIZES[-1], samples))
