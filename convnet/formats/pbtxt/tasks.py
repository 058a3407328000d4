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

# The fields that make an output take each task's targets.
OUTPUT_FIELDS = {
    "classification": {"activation": "SOFTMAX"},
    "multilabel": {"loss_function": "CROSS_ENTROPY_BINARY"},
    "regression": {"loss_function": "SQUARED_ERROR"},
    "segmentation": {"activation": "PIXEL_SOFTMAX"},
}
TASKS = tuple(OUTPUT_FIELDS)


def task_of(network: Network, output: Layer | None = None) -> str:
    """Returns which of `TASKS` an output solves. By default that is the network's last output.

    An imported network states no loss, so its output decides: a sigmoid is multilabel, a single number is a
    regression, a map of scores is a segmentation, and other scores are a classifier's.
    """
    output = output or network.last_output
    if output.activation == "PIXEL_SOFTMAX":
        return "segmentation"
    if output.has_softmax or output.has_labels:
        return "classification"
    if is_regression(output):
        return "regression"
    if probability_function(network, output) == "sigmoid" or "BINARY" in enum_name(output.config, "loss_function"):
        return "multilabel"
    if (output.shape.channels == 1 and min(output.shape[:2]) > 1) or output.shape.size == 1:
        return "multilabel" if output.config.class_name else "regression"
    return "segmentation" if min(output.shape[:2]) > 1 else "classification"


def taking_targets(network: Network, task: str | None = None, names: Sequence[str] = ()) -> Network:
    """Returns a copy to open labeled data for, whose last output states its task and has any `names` for its classes.

    The copy is not for computing, as it may have gained a softmax. Only plain logits can be given another `task`.
    """
    output, own = network.last_output, task_of(network)
    is_stated = output.has_softmax or output.has_labels or is_regression(output)
    if task not in (None, *TASKS):
        raise ConvnetError(f"there is no task '{task}'. {suggestion(str(task), TASKS)}")
    if task not in (None, own) and (is_stated or not gives_logits(network, output)):
        raise ConvnetError(f"{output.label} is made for {own}, not for {task}; leave out --task.")
    model = copy.deepcopy(network.model)
    config = next(layer for layer in model.layer if layer.name == output.name)
    set_from(config, {} if is_stated else OUTPUT_FIELDS[task or own])
    set_from(config, {"class_name": names or output.config.class_name})
    with concerning(f"for {task or own}"):
        return Network(model)
