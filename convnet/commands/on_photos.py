"""What `extract` and `predict` share."""

import contextlib
from argparse import Namespace
from collections.abc import Generator, Sequence

import numpy as np

from convnet.data.images.preprocessing import cut_for
from convnet.formats.draft import Imported
from convnet.inference.image_batches import PhotoBatch
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.runner import Request, Runner
from convnet.parallel.ranks import ranks_of
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn

Results = Generator[tuple[PhotoBatch, list[np.ndarray]], None, None]


def results_for(
    arguments: Namespace, opened: Imported, request: Request, paths: Sequence[str]
) -> contextlib.closing[Results]:
    """As `Runner.on_photos`, with a warning for each photo that is skipped."""

    runner = Runner(opened.network, opened.weights, arguments.device)
    cut_for(layer := runner.input_of(request), layer.config.preprocessing)  # it may take no images at all
    require_scale(opened, layer)

    def results() -> Results:
        ranks, read = ranks_of(arguments), 0
        for batch, arrays in runner.on_photos(request, paths, arguments.batch_size, arguments.skip_bad, ranks):
            for path, problem in batch.skipped:
                warn(f"skipped {path}: {problem}.")
            read += len(batch.paths)
            yield batch, arrays
        if ranks.is_first and not read:
            raise ConvnetError("none of the photos could be read.")

    return contextlib.closing(results())
