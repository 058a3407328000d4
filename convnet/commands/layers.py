"""`convnet layers`."""

from argparse import Namespace

from convnet.data.images.preprocessing import describe
from convnet.inference.opening import open_network
from convnet.reports import summary


def run(arguments: Namespace) -> int:
    console, network = summary.open_console(), open_network(arguments.model, arguments.weights, arguments.input_size)
    console.print(summary.layer_table(network, with_aliases=True))
    for layer in network.inputs:
        if layer.config.HasField("preprocessing"):
            console.print(describe(layer, layer.config.preprocessing), soft_wrap=True)
    return 0
