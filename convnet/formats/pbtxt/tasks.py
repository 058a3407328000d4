"""Tells which task a network solves."""

from convnet.formats.pbtxt.heads import is_regression
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.logits import probability_function
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name

TASKS = ("classification", "multilabel", "regression", "segmentation")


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
