"""`run_convnet.py MODEL.pbtxt PARAMS.h5 MEANS.h5`: the original's demo of its Python class."""

from argparse import Namespace

import numpy as np

from convnet.inference.opening import open_network
from convnet.support.terminal import say
from convnet.toronto.python_class import ConvNet
from cudamat.matrix.storage import use_device
from cudamat.runtime.devices import get_device

CASES = 128


def run(arguments: Namespace) -> int:
    network, net = open_network(str(arguments.model), None, None), ConvNet(arguments.model)
    layer = network.inputs[0]
    net.Load(arguments.parameters)
    net.SetNormalizer(arguments.means, layer.shape.height, layer.shape.width)
    use_device(get_device(arguments.device))
    net.Fprop(np.random.default_rng(network.model.seed % 2**32).standard_normal((CASES, layer.shape.size), np.float32))
    for name in net.GetLayerNames():
        say(f"{name} {net.GetState(name).shape}")
    say(*str(net.GetState(network.last_output.name)).splitlines())
    return 0
