"""Runs a trained network once over labeled data, and scores its last output."""

import contextlib
import copy
import functools
from collections.abc import Iterator

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.data.plain import without_augmentation
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import EMBEDDING
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.logits import gives_logits
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.tasks import task_of
from convnet.formats.pbtxt.writer import set_from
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
SOFTMAXES = {"classification": "SOFTMAX", "segmentation": "PIXEL_SOFTMAX"}


def evaluate(opened: Imported, config: schema.DatasetConfig, device: str | None = None) -> Metrics:
    """Returns the metrics of the network's task. Each readable sample counts once, and is not augmented."""
    network, output, task = opened.network, opened.network.last_output, task_of(opened.network)
    if EMBEDDING in output.config.alias:
        raise ConvnetError(
            f"{output.label} is a backbone's embedding, not a score for each class; train the model first, which gives "
            "it a head."
        )
    scores, are_probabilities = _scores_of(network, output, task)
    scorer, opened_device = Scorer(output, task, are_probabilities), get_device(device)
    config = without_augmentation(config, _batch_size(network, opened_device))
    labeled = _taking_labels(network, task)
    dataset = Dataset(labeled, config, [*labeled.inputs_behind([output]), labeled.last_output], may_skip=True)
    with contextlib.closing(dataset):
        for layer in network.inputs_behind([output]) if dataset.has_images else ():
            require_scale(opened, layer)
        choice = PrecisionChoice(opened_device, network, opened.weights, [scores])
        with contextlib.closing(Feed(opened_device, dataset, once_in_order=True)) as feed:
            for values, targets in _batches(dataset, feed, choice):
                scorer.add(in_target_units(dataset, output, values), targets)
    return scorer.metrics(skipped=len(dataset.skipped))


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


def _scores_of(network: Network, output: Layer, task: str) -> tuple[Layer, bool]:
    """Returns the layer to compute, and whether it holds probabilities.

    Logits are taken where there are any, because probabilities that round to 0 or 1 lose their ranking and their loss.
    """
    if task == "regression" or output.activation == "FRAME_SOFTMAX":
        return output, task != "regression"
    if output.has_softmax or (output.activation == "LOGISTIC" and output.frames == 1):
        logits = copy.copy(output)
        logits.value = output.logits
        return logits, False
    return output, not gives_logits(network, output)


def _taking_labels(network: Network, task: str) -> Network:
    """Returns the network that data is opened for. An imported classifier's copy gets the softmax that takes labels."""
    output = network.last_output
    if task not in SOFTMAXES or output.has_softmax or output.has_labels:
        return network
    model = copy.deepcopy(network.model)
    set_from(next(layer for layer in model.layer if layer.name == output.name), {"activation": SOFTMAXES[task]})
    return Network(model)
