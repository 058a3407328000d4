"""Tells which task a network solves."""

import copy
from collections.abc import Sequence

from convnet.formats.pbtxt.heads import is_regression
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.logits import gives_logits, probability_function
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError, concerning, suggestion
from convnet.support.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION, TASKS

# The fields that make an output take each task's targets.
OUTPUT_FIELDS = {
    CLASSIFICATION: {"activation": "SOFTMAX"},
    MULTILABEL: {"loss_function": "CROSS_ENTROPY_BINARY"},
    REGRESSION: {"loss_function": "SQUARED_ERROR"},
    SEGMENTATION: {"activation": "PIXEL_SOFTMAX"},
}


def check_task(task: object) -> None:
    """Refuses anything but a task's name or None."""
    if task not in (None, *TASKS):
        raise ConvnetError(f"there is no task {task!r:.60}. {suggestion(str(task), TASKS)}")


def stated_task(output: Layer) -> str | None:
    """Returns the task that an output's own activation or loss is for, or None if it has plain scores."""
    if output.has_masks:
        return SEGMENTATION
    if output.has_softmax or output.has_labels:
        return CLASSIFICATION
    if is_regression(output):
        return REGRESSION
    is_binary = output.activation == "LOGISTIC" or "BINARY" in enum_name(output.config, "loss_function")
    return MULTILABEL if is_binary else None


def task_of(network: Network, output: Layer | None = None) -> str:
    """Returns which task an output solves. By default that is the network's last output.

    An imported network states no loss, so its output decides: a sigmoid is multilabel, a single number is a
    regression, a map of scores is a segmentation, and other scores are a classifier's.
    """
    output = output or network.last_output
    if task := stated_task(output):
        return task
    if probability_function(network, output) == "sigmoid":
        return MULTILABEL
    if (output.shape.channels == 1 and min(output.shape[:2]) > 1) or output.shape.size == 1:
        return MULTILABEL if output.config.class_name else REGRESSION
    return SEGMENTATION if min(output.shape[:2]) > 1 else CLASSIFICATION


def taking_targets(network: Network, task: str | None = None, names: Sequence[str] = ()) -> Network:
    """Returns a copy to open labeled data for, whose last output states its task and has any `names` for its classes.

    The copy is not for computing, as it may have gained a softmax. Only plain logits can be given another `task`.
    """
    output, own = network.last_output, task_of(network)
    is_stated = output.has_softmax or output.has_labels or is_regression(output)
    check_task(task)
    if task not in (None, own) and (is_stated or not gives_logits(network, output)):
        raise ConvnetError(f"{output.label} is made for {own}, not for {task}; leave out --task.")
    model = copy.deepcopy(network.model)
    config = next(layer for layer in model.layer if layer.name == output.name)
    set_from(config, {} if is_stated else OUTPUT_FIELDS[task or own])
    set_from(config, {"class_name": names or output.config.class_name})
    with concerning(f"for {task or own}"):
        return Network(model)
