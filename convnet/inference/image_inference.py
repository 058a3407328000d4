"""Runs an opened model on image files, for extraction and prediction."""

import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from convnet.data.images.preprocessing import transform_for
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats.draft import Imported
from convnet.inference.image_batches import ImageBatch
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.runner import Request, Runner
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn

Results = Generator[tuple[ImageBatch, list[np.ndarray]], None, None]


class ImageInputs(NamedTuple):
    """Names images, and says how to read them. Each of the `names` is a file, a folder, a pattern or a list."""

    names: Sequence[str]
    columns: Columns = DETECTED
    batch_size: int | None = None
    ten_crop: bool = False
    skip_bad: bool = False


def run_on_images(
    opened: Imported, device: str | None, request: Request, paths: Sequence[str], images: ImageInputs
) -> contextlib.closing[Results]:
    """Yields what `image_results` does, and raises an error if no image could be read."""
    check_takes_images(opened, request)

    def results() -> Results:
        read = 0
        for batch, arrays in image_results(Runner(opened.network, opened.weights, device), request, paths, images):
            read += len(batch.paths)
            yield batch, arrays
        if not read:
            raise no_readable_image()

    return contextlib.closing(results())


def check_takes_images(opened: Imported, request: Request) -> None:
    """Refuses an input layer that cannot take images, or whose preprocessing is unknown."""
    layer = Runner(opened.network, opened.weights, None).input_of(request)
    transform_for(layer, layer.config.preprocessing)
    require_scale(opened, layer)


def image_results(
    runner: Runner,
    request: Request,
    paths: Sequence[str],
    images: ImageInputs,
    ranks: Ranks = SINGLE_PROCESS,
    start: int = 0,
) -> Results:
    """Yields what `Runner.on_images` does, and warns of each image that is skipped."""
    if start == len(paths):
        return
    for batch, arrays in runner.on_images(request, paths, images.batch_size, images.skip_bad, ranks, start):
        for path, problem in batch.skipped:
            warn(f"skipped {path}: {problem}.")
        yield batch, arrays


def no_readable_image() -> ConvnetError:
    return ConvnetError("none of the images could be read.")
