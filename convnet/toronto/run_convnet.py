"""Runs Toronto ConvNet's demo of its Python class, for `run_convnet.py MODEL.pbtxt PARAMS.h5 MEANS.h5`."""

from pathlib import Path

import numpy as np

from convnet.inference.opening import open_network
from convnet.toronto.python_class import ConvNet
from cudamat.matrix.storage import use_device
from cudamat.runtime.devices import get_device

SAMPLES = 128


def run_demo(
    model: Path, parameters: Path, means: Path, device: str | None = None
) -> tuple[dict[str, tuple[int, ...]], np.ndarray]:
    """Runs the network on random samples. Returns the shape of each layer's state, and the output's state."""
    network, net = open_network(str(model), None, None), ConvNet(model)
    shape = network.inputs[0].shape
    net.Load(parameters)
    net.SetNormalizer(means, shape.height, shape.width)
    use_device(get_device(device))
    net.Fprop(np.random.default_rng(network.model.seed % 2**32).standard_normal((SAMPLES, shape.size), np.float32))
    return {name: net.GetState(name).shape for name in net.GetLayerNames()}, net.GetState(network.last_output.name)
