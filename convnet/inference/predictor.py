"""Defines the predictor that `convnet.load` returns. See docs/guides/features.md."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from convnet.data.images.formats.loading import Source
from convnet.data.images.listing import find_images
from convnet.data.images.pixel_arrays import as_images
from convnet.data.images.preprocessing import transform_for
from convnet.data.tables.reader import Columns
from convnet.formats.draft import Imported
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import Statistics, is_image, states_scale, statistics_for, takes_images
from convnet.formats.pbtxt.tasks import task_of
from convnet.formats.runs.history import history_of
from convnet.formats.runs.saved import SavedRun
from convnet.inference.arrays import as_finite_rows, as_floats, as_indices, as_numbers, with_batch_at
from convnet.inference.compiler import POOLS
from convnet.inference.image_arrays import as_batch, fits_as_it_is, in_layer_order
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.opening import ModelSource
from convnet.inference.runner import Request, Runner, mean_of_views
from convnet.support.errors import ConvnetError, spelling_flags_as_keywords
from cudamat.runtime.devices import get_device

if TYPE_CHECKING:
    from convnet.inference.evaluation.metrics import Metrics

AS_FLOATS = "A float32 array needs none."

Results = tuple[int, Iterator[list[np.ndarray]]]  # the number of samples, and each batch's array for each layer


class Predictor:
    """Runs a trained network on a device. `convnet.load` and `convnet.train` return one.

    The input `x` of `predict` and `features` is one of these:

    - Images, which get the model's preprocessing: a path (of an image, a folder, a pattern or a list), a Pillow image,
      a uint8 array, or a list of those. A uint8 array is one RGB or gray image or a batch, of any size, with up to 4
      channels first, last or absent.
    - A float NCHW array, which reaches the network as it is. An ONNX model with an NHWC input takes either order.
    - For a `one_hot` input, an (N, frames) array of indices, with -1 for none.

    Arrays of other integers are refused where pixels and prepared values would differ. A network with several inputs
    needs `convnet extract --feature-config`.

    Results are float32 arrays with a row per sample: (N, C) for a layer of one pixel or a pooled one, and otherwise
    NCHW. An ONNX model's outputs have the shapes that its file gives them.

    The first call compiles a program for its layers and batch size. The latest six programs are kept, each with a copy
    of the weights. On a GPU, batch sizes are rounded up to a power of four.

    Threads may share a predictor, and a forked child may use it on the CPU; a fork waits for any batch in progress.
    CUDA does not survive a fork, so with a GPU use multiprocessing's `spawn`.

    The attribute `history` has a dict for each epoch of the run that the weights come from. See
    docs/reference/files.md.
    """

    def __init__(self, opened: Imported, device: str | None, source: ModelSource | None = None) -> None:
        self._source, self._device = source or ModelSource(opened.network.model.name), device
        self._gpu_process = os.getpid() if get_device(device).is_gpu else None
        self._opened, self._runner = opened, Runner(opened.network, opened.weights, device)
        # Each process has its own lock, because a fork may copy one that another thread holds.
        self._locks: dict[int, threading.Lock] = {}
        self._origin = opened.weights.origin
        self.history = history_of(self._origin) if self._origin else []

    @property
    def layers(self) -> list[str]:
        """Lists the names of the layers."""
        return [config.name for config in self._opened.network.model.layer]

    @property
    def task(self) -> str:
        """Returns "classification", "multilabel", "regression" or "segmentation"."""
        return task_of(self._opened.network)

    @property
    def class_names(self) -> list[str]:
        """Returns the name of each column that `predict` gives, or an empty list if they have none."""
        self._name_classes()
        return list(self._opened.network.last_output.config.class_name)

    @property
    def path(self) -> Path | None:
        """Returns the saved model of the run that the weights come from, if they come from a run."""
        run = SavedRun(origin) if (origin := self._origin) else None
        return run.model_path if run and run.model else None

    def evaluate(
        self,
        data: Any,
        *,
        task: str | None = None,
        class_names: Sequence[str] | None = None,
        image_column: str | None = None,
        label_column: str | Sequence[str] | None = None,
        skip_bad: bool = False,
    ) -> "Metrics":
        """Returns the task's `Metrics` on a folder, a table, a data config or `(images, targets)`.

        The keywords mean what the flags of `convnet evaluate` mean. `class_names` may also be a list or a dict.
        """
        from convnet.inference.evaluation.evaluate import evaluate_data

        self._check_process()
        self._name_classes()
        keywords = spelling_flags_as_keywords(["task", "class_names", "image_column", "label_column", "skip_bad"])
        with keywords, self._locks.setdefault(os.getpid(), threading.Lock()):
            columns = Columns.given(image_column, label_column)
            return evaluate_data(
                self._opened, data, self._device, task=task, class_names=class_names, columns=columns, skip_bad=skip_bad
            )

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the network as ONNX, with its preprocessing and class names.

        Without `overwrite`, it refuses to replace a file that is not its own unchanged output.
        """
        from convnet.inference.exporting import export_opened

        if (file := Path(path).expanduser()).suffix.lower() != ".onnx":
            raise ConvnetError(f"the path is '{path}'; name a file that ends in .onnx.")
        with spelling_flags_as_keywords(["overwrite"]):
            export_opened(self._source, self._opened, file, overwrite=overwrite)

    def predict(self, x: Any, *, ten_crop: bool = False) -> np.ndarray:
        """Returns the network's last output, or with `ten_crop` its mean over five crops and their mirror images.

        A classifier from the Hub gives logits, and a backbone its pooled embedding. A network from `convnet.train`
        gives (N, classes) probabilities, (N, outputs) values in the targets' own units, or (N, classes, H, W)
        probabilities.
        """
        name = self._opened.network.last_output.name
        return self.features(x, [name], ten_crop=ten_crop)[name]

    def features(
        self, x: Any, layers: str | Iterable[str], *, pool: str | None = None, ten_crop: bool = False
    ) -> dict[str, np.ndarray]:
        """Returns a dict with the values of `layers`, under the names given.

        `pool` is "average" or "max", over each channel's pixels. An imported network's last layer also answers to
        `output`.
        """
        names = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
        if pool not in (None, *POOLS):
            raise ConvnetError(f"pool is {pool!r}; it must be 'average', 'max' or None.")
        if not names:
            raise ConvnetError("no layer is named; give one or more of this network's `layers`.")
        request = Request(tuple(self._opened.network.layer(str(name)) for name in names), pool, ten_crop)
        self._check_process()
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            count, batches = self._run(request, x)
            results = [np.empty((count, *self._shape(layer, pool)), np.float32) for layer in request.layers]
            first = 0
            for arrays in batches:
                for result, array in zip(results, arrays, strict=True):
                    result[first : first + len(array)] = array.reshape(-1, *result.shape[1:])
                first += len(arrays[0])
        for index, layer in enumerate(request.layers):
            if not pool and (place := self._opened.batch_places.get(layer.name)):
                results[index] = with_batch_at(results[index], *place)
        return dict(zip(names, results, strict=True))

    def _name_classes(self) -> None:
        if not (output := self._opened.network.last_output).config.class_name:
            self._source.name_classes(output)

    def _check_process(self) -> None:
        if self._gpu_process not in (None, os.getpid()):
            raise ConvnetError(
                "a GPU cannot be used after a fork. Start the process with multiprocessing's 'spawn' method, and load "
                "the network there."
            )

    def _run(self, request: Request, x: Any) -> Results:
        if (layer := self._runner.input_of(request)).config.one_hot:
            return self._on_rows(request, as_indices(x, layer))
        if isinstance(x, str | os.PathLike | Image.Image):
            x = [x]
        elif isinstance(x, Iterator | Set) or _is_column_of_objects(x):
            x = list(x)
        if (
            isinstance(x, Sequence)
            and x
            and all(map(_is_image_input, x))
            and (takes_images(layer) or _has_image_objects(x))
        ):
            return self._on_images(request, layer, _sources(x, layer))
        values = as_numbers(x, "the input must be an array of numbers, Pillow images, or paths of images;")
        is_scaled = is_image(layer) or layer.config.HasField("preprocessing")
        if values.dtype == np.uint8 and is_scaled:
            return self._on_pixels(request, layer, values)
        if values.dtype.kind in "iu" and is_scaled and not _takes_plain_bytes(layer):
            raise ConvnetError(
                f"the input holds {values.dtype}. Convert it to uint8 if it holds pixels from 0 to 255, which get the "
                "model's preprocessing, or to float32 if it is to reach the network as it is."
            )
        if layer.name in self._opened.channels_last and values.shape[1:] == tuple(layer.shape):
            values = np.moveaxis(values, 3, 1)
        rows = _as_rows(as_floats(values, ""), layer, self._opened.shapes.get(layer.name))
        return self._on_rows(request, as_finite_rows(rows, layer.shape.size))

    def _on_pixels(self, request: Request, layer: Layer, pixels: np.ndarray) -> Results:
        if takes_images(layer):
            batch = as_batch(pixels, layer)
            if request.ten_crop or not fits_as_it_is(batch, layer):
                return self._on_images(request, layer, as_images(batch))
            pixels = np.moveaxis(batch, 3, 1)
        require_scale(self._opened, layer, AS_FLOATS)
        rows = in_layer_order(_as_rows(pixels, layer, self._opened.shapes.get(layer.name)), layer)
        return self._on_rows(request, rows, statistics_for(layer, layer.config.preprocessing))

    def _on_images(self, request: Request, layer: Layer, images: Sequence[Source]) -> Results:
        transform_for(layer, layer.config.preprocessing)  # This raises if the layer cannot take images.
        require_scale(self._opened, layer, AS_FLOATS)
        batches = self._runner.on_images(request, images) if images else ()
        return len(images), ([mean_of_views(array, request) for array in arrays] for _, arrays in batches)

    def _on_rows(self, request: Request, rows: np.ndarray, statistics: Statistics | None = None) -> Results:
        if request.ten_crop:
            raise ConvnetError("ten_crop needs images; give their paths, Pillow images or uint8 images.")
        return len(rows), self._runner.on_rows(request, rows, statistics) if len(rows) else iter(())

    def _shape(self, layer: Layer, pool: str | None) -> tuple[int, ...]:
        return (layer.shape.channels,) if pool else self._opened.result_shape(layer)


def _is_column_of_objects(x: Any) -> bool:
    """Returns whether `x` is an array or a pandas column of paths or images."""
    return getattr(x, "ndim", 0) == 1 and getattr(getattr(x, "dtype", None), "kind", "") in ("O", "U", "T")


def _is_image_input(item: Any) -> bool:
    is_pixels = isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim in (2, 3)
    return is_pixels or isinstance(item, str | os.PathLike | Image.Image)


def _has_image_objects(items: Sequence[Any]) -> bool:
    return not all(isinstance(item, np.ndarray) for item in items)


def _sources(items: Sequence[Any], layer: Layer) -> list[Source]:
    sources: list[Source] = []
    for are_paths, group in itertools.groupby(items, lambda item: isinstance(item, str | os.PathLike)):
        if are_paths:
            sources += find_images(group)
        else:
            for item in group:
                is_pillow = isinstance(item, Image.Image)
                sources += [item] if is_pillow else as_images(as_batch(np.atleast_3d(item)[None], layer))
    return sources


def _takes_plain_bytes(layer: Layer) -> bool:
    """Returns whether whole numbers mean the same as pixels and as floats, or the model says nothing of pixels."""
    if not states_scale(layer):
        return True
    mean, std = statistics_for(layer, layer.config.preprocessing)
    return not mean.any() and bool((std == 1).all())


def _as_rows(values: np.ndarray, layer: Layer, declared: tuple[int, ...] | None) -> np.ndarray:
    (height, width, channels), framed = layer.shape, (layer.frames, *layer.frame.channels_first)
    if values.shape[1:] not in ((channels, height, width), (layer.shape.size,), declared, framed):
        remedy = "reshape it, or load the network with another input_size"
        if values.shape[1:] == (height, width, channels):
            remedy = "move the channels first, with x.transpose(0, 3, 1, 2)"
        elif values.shape == (channels, height, width):
            remedy = "add the batch's axis, with x[None]"
        taken = f"(N, {channels}, {height}, {width})"
        raise ConvnetError(f"the input has the shape {values.shape}, but {layer.label} takes {taken}; {remedy}.")
    return values.reshape(len(values), layer.shape.size)
