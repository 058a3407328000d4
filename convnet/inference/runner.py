"""Runs a network on any number of arrays or images, a batch at a time."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.formats.loading import Source
from convnet.data.images.views import view_count
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.preprocessing import Statistics
from convnet.inference.batch_jobs import jobs_for
from convnet.inference.fork_safety import without_forks
from convnet.inference.image_batches import ImageBatch, ImageBatches
from convnet.inference.precision_choice import AnyInference, PrecisionChoice
from convnet.inference.slots import Slots
from convnet.ir.weights import Weights
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError
from cudamat.ops.images import ceil_div
from cudamat.runtime.devices import get_device, may_use_gpus

GPU_BATCH, CPU_BATCH = 256, 8  # Larger batches are no faster.
MAX_LAYER_VALUES = 1 << 28  # the most values of one layer in a batch, which limits batches of large images
MAX_COMPILED = 6


class Request(NamedTuple):
    """Says which layers to compute, how to pool them, and whether each image has ten views."""

    layers: tuple[Layer, ...]
    pool: str | None = None
    ten_crop: bool = False

    @property
    def views(self) -> int:
        return view_count(self.ten_crop)


def mean_of_views(rows: np.ndarray, request: Request) -> np.ndarray:
    """Averages the views of each image into one row."""
    return rows.reshape(-1, request.views, *rows.shape[1:]).mean(axis=1) if request.ten_crop else rows


class Runner:
    """Compiles and runs requests. It is not thread-safe.

    The device is opened only when it is first needed, so that images are decoded in the meantime.
    `chosen` is what `precision_of` returned in an interrupted run. See `PrecisionChoice`.
    """

    def __init__(self, network: Network, weights: Weights, device_name: str | None, chosen: str | None = None) -> None:
        self.network, self._weights, self._device_name, self._chosen = network, weights, device_name, chosen
        self._compiled: dict[object, tuple[Slots, AnyInference]] = {}  # The most recently used comes last.
        self._choices: dict[object, PrecisionChoice] = {}
        self._inputs: dict[Request, Layer] = {}
        self._max_batch_size = MAX_LAYER_VALUES // max(layer.shape.size for layer in network.layers.values())

    def input_of(self, request: Request) -> Layer:
        return self._inputs.get(request) or self._inputs.setdefault(request, self._find_input(request))

    def _find_input(self, request: Request) -> Layer:
        first, *others = inputs = self.network.inputs_behind(request.layers)
        owner = self.network.data_owner(first)
        if any(self.network.data_owner(other) is not owner for other in others):
            names = " and ".join(f"'{layer.name}'" for layer in inputs[:2])
            raise ConvnetError(f"this needs the inputs {names}; give each its data through --feature-config.")
        if unlike := [layer for layer in inputs if layer.shape != owner.shape]:
            raise ConvnetError(f"{unlike[0].label} takes a crop of '{owner.name}'; use --feature-config.")
        return owner

    def precision_of(self, request: Request) -> str:
        """Returns the name of the precision in use, such as "float16". Call it once a batch has been computed.

        With `auto`, a later batch that fails its check can still change "float16" to "float32".
        """
        return self._choice_for(request).name

    def _choice_for(self, request: Request) -> PrecisionChoice:
        if (key := (request.layers, request.pool)) not in self._choices:
            device = get_device(self._device_name)
            self._choices[key] = PrecisionChoice(device, self.network, self._weights, *key, self._chosen)
        return self._choices[key]

    def batch_size_for(self, samples: int, views: int = 1) -> int:
        """Returns a power of four on a GPU, so that few sizes are compiled. On the CPU, it evens out the batches."""
        is_gpu = may_use_gpus(self._device_name)
        limit = max(min(GPU_BATCH if is_gpu else CPU_BATCH, self._max_batch_size) // views, 1)
        if is_gpu:
            return min(4 ** ceil_div((samples - 1).bit_length(), 2), limit)
        return ceil_div(samples, ceil_div(samples, limit))

    def compiled(
        self, request: Request, batch_size: int, statistics: Statistics | None = None
    ) -> tuple[Slots, AnyInference]:
        """Returns the input buffer and the program for floats or, given their `statistics`, for bytes."""
        key = request, batch_size, statistics is None
        if key not in self._compiled:
            if len(self._compiled) >= MAX_COMPILED:
                del self._compiled[next(iter(self._compiled))]
            with without_forks():
                slots = Slots(get_device(self._device_name), self.input_of(request), batch_size, statistics)
                inference = self._choice_for(request).compile(slots)
            self._compiled[key] = slots, inference
        self._compiled[key] = self._compiled.pop(key)
        return self._compiled[key]

    def on_rows(
        self, request: Request, rows: np.ndarray, statistics: Statistics | None = None
    ) -> Iterator[list[np.ndarray]]:
        """Yields an array for each layer of each batch. A row is ordered [channel][y][x]; bytes need `statistics`."""
        slots, inference = self.compiled(request, self.batch_size_for(len(rows)), statistics)
        size = slots.batch_size
        batches = ((None, rows[first : first + size], first) for first in range(0, len(rows), size))
        yield from (arrays for _, arrays in self._choice_for(request).run(jobs_for(slots, inference, batches)))

    def on_images(
        self,
        request: Request,
        paths: Sequence[Source],
        batch_size: int | None = None,
        skip_bad: bool = False,
        ranks: Ranks = SINGLE_PROCESS,
        start: int = 0,
    ) -> Iterator[tuple[ImageBatch, list[np.ndarray]]]:
        """Yields each batch with its arrays, which have a row for each view. A batch that is wholly skipped has none.

        The `ranks` divide the batches among them, and rank 0 gets them all. The images before `start` are left out, but
        count in the choice of the batch size.
        """
        size = min(batch_size, len(paths)) if batch_size else self.batch_size_for(len(paths), request.views)
        layer = self.input_of(request)
        checked_bit_depth(paths, layer.config.preprocessing.bit_depth)
        batches = ImageBatches(paths[start:], layer, size, request.ten_crop, skip_bad, ranks, self._device_name)
        with contextlib.closing(batches):
            slots, inference = self.compiled(request, size * request.views, batches.statistics)
            firsts = itertools.count(
                start * request.views + ranks.index * slots.batch_size, ranks.count * slots.batch_size
            )
            numbered = (  # Rank 0 needs no pixels.
                (batch._replace(pixels=np.empty(0)), batch.pixels, next(firsts)) for batch in batches
            )
            yield from self._choice_for(request).run(jobs_for(slots, inference, numbered), ranks)
