"""Implements `convnet layers`."""

from argparse import Namespace

from convnet.data.images.preprocessing import describe
from convnet.inference.opening import open_network
from convnet.reports.summary import layer_table
from convnet.support.console import open_console
from convnet.support.terminal import say


def run(arguments: Namespace) -> None:
    network = open_network(arguments.model, arguments.weights, arguments.input_size)
    open_console().print(layer_table(network, with_aliases=True))
    for layer in network.inputs:
        if layer.config.HasField("preprocessing"):
            say(describe(layer, layer.config.preprocessing))
