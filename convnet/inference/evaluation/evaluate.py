"""Runs a trained network once over labeled data, and scores its last output."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.data.images.config import image_streams
from convnet.data.images.listing import has_image_suffix
from convnet.data.labeled import Data, as_data, dataset_for, is_config
from convnet.data.plain import without_augmentation
from convnet.data.tables.class_names import given_class_names
from convnet.data.tables.file_lists import FileList
from convnet.data.tables.reader import DETECTED, Columns, column_in
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import EMBEDDING
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.tasks import taking_targets, task_of
from convnet.inference.evaluation.metrics import Metrics
from convnet.inference.evaluation.scorer import Scorer, in_target_units
from convnet.inference.fork_safety import without_forks
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.precision_choice import PrecisionChoice
from convnet.inference.runner import CPU_BATCH, GPU_BATCH, MAX_LAYER_VALUES
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import gather
from cudamat.ops.boxes import box_targets
from cudamat.ops.images import images
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Device
from cudamat.runtime.program import Program

MAX_OUTPUT_VALUES = 1 << 23  # the most in a batch, which the host scores in float64


def evaluate_data(
    opened: Imported,
    data: Any,
    device: str | None = None,
    *,
    task: str | None = None,
    class_names: str | os.PathLike[str] | Sequence[str] | None = None,
    columns: Columns = DETECTED,
    skip_bad: bool = False,
) -> Metrics:
    """Evaluates on a folder, a table, a data config or `(images, targets)`. `class_names` replace the model's."""
    labeled = taking_targets(opened.network, task)
    if class_names is not None:
        labeled = taking_targets(opened.network, task, given_class_names(class_names, labeled.last_output.classes))
    data = as_data(data)
    config = dataset_for(labeled, data, False, _columns_as_trained(opened.network.model, data, columns))
    for stream in config.data_config if skip_bad else ():
        stream.skip_bad = True
    return evaluate(opened, config, device, labeled)


def evaluate(
    opened: Imported, config: schema.DatasetConfig, device: str | None = None, labeled: Network | None = None
) -> Metrics:
    """Returns the metrics of the network's task. Each readable sample counts once, and is not augmented.

    `labeled` is a result of `taking_targets`, which may state another task or other classes.
    """
    network, output, labeled = opened.network, opened.network.last_output, labeled or taking_targets(opened.network)
    if EMBEDDING in output.config.alias:
        raise ConvnetError(
            f"{output.label} is a backbone's embedding, not a score for each class; train the model first, which gives "
            "it a head."
        )
    scorer = Scorer(network, output, task_of(labeled), labeled.last_output.config.class_name)
    config = without_augmentation(config, _batch_size(network, opened_device := get_device(device)))
    dataset = Dataset(labeled, config, [*labeled.inputs_behind([output]), labeled.last_output], may_skip=True)
    with contextlib.closing(dataset):
        for layer in network.inputs_behind([output]) if dataset.has_images else ():
            require_scale(opened, layer)
        choice = PrecisionChoice(opened_device, network, opened.weights, [scorer.layer])
        with contextlib.closing(Feed(opened_device, dataset, once_in_order=True)) as feed:
            for values, targets in _batches(dataset, feed, choice):
                scorer.add(in_target_units(dataset, output, values), targets)
    return scorer.metrics(skipped=len(dataset.skipped))


def _columns_as_trained(model: schema.Model, data: Data, given: Columns) -> Columns:
    """Completes the choice of a table's columns with those that training was given, if the table has them too."""
    if not (isinstance(data, Path) and data.is_file()) or is_config(data):
        return given
    for trained in map(Columns.of, image_streams(model.train_dataset)):
        if trained.image and not given.image:
            with contextlib.suppress(ConvnetError):
                FileList(data, has_image_suffix, trained.image)
                given = given._replace(image=trained.image)
        if trained.label and not given.label:
            table = FileList(data, has_image_suffix, given.image).table
            for names in ([trained.label], trained.label.split(",")):
                if all(column_in(table.header, name.strip(), table.width) is not None for name in names):
                    given = given._replace(label=trained.label)
    return given


def _batch_size(network: Network, device: Device) -> int:
    largest = max(layer.shape.size for layer in network.layers.values())
    limits = MAX_LAYER_VALUES // largest, MAX_OUTPUT_VALUES // network.last_output.shape.size
    return max(min(GPU_BATCH if device.is_gpu else CPU_BATCH, *limits), 1)


def _batches(dataset: Dataset, feed: Feed, choice: PrecisionChoice) -> Iterator[list[np.ndarray]]:
    """Yields each batch's scores and targets, with a row for each sample that is neither filler nor skipped."""
    output = dataset.network.last_output
    targets = images(feed.step.device, (feed.batch_size, 1, 1, output.row.size), FLOAT32)
    source, fields = feed.source(output)._replace(mean=None, std=None), feed.fields_of_view(output)
    with without_forks():
        inference = choice.compile(feed)
        load_targets = Program(box_targets(source, fields, targets) if fields else gather(source, targets), [targets])

    def compute(step: int, first: int) -> list[np.ndarray]:
        feed.seek(step)
        feed.run(load_targets, 1)
        count = min(feed.batch_size, feed.rows - first)
        with without_forks():
            arrays = inference.compute(count, first)[0], targets.download()
        readable = [at for at in range(count) if first + at not in dataset.skipped]
        return [array.reshape(len(array), -1)[readable] for array in arrays]

    return choice.run(functools.partial(compute, *batch) for batch in enumerate(feed.batch_starts))
