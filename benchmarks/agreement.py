"""Compares the loss and every gradient of one step with PyTorch's, on the same weights and batch, without dropout.

An error is the norm of a tensor's difference over the norm of its reference. For `float32` (with TF32 off) the
reference is PyTorch in float64; for `bfloat16`, which needs a GPU, it is PyTorch in float32. Each error of `ours`
stands beside that of `torch` in the same precision.

Rounding carries a few units across a ReLU's kink, or changes a pool's maximum, and in a deep network that alone moves
float32 gradients by a percent, on both sides. --smooth removes those kinks, and so shows the arithmetic's own error.
"""

import argparse
import copy
import gc
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import workloads
from torch_network import TorchNetwork, torch

from convnet.compiler.options import Options
from convnet.data.synthetic import random_targets
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.ir.parameters import Parameter, Values
from convnet.support.errors import ConvnetError
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import BFLOAT16
from cudamat.runtime.gpu import Gpu

MAX_INPUTS = 32 * 3 * 224 * 224  # It bounds the default batch, so that float64 fits a GPU.
VANISHING = 1e-10  # It is relative to the largest gradient. A bias before batch norm has only rounding errors.

Arrays = dict[str, np.ndarray]


class Step(NamedTuple):
    loss: float
    gradients: dict[str, torch.Tensor]


def random_weights(network: Network) -> Arrays:
    """Returns weights in the layout of files. No bias, gamma or beta is 0 or 1, which would hide mistakes."""
    generator, order = np.random.default_rng(1), list(network.layers)
    joins = [layer for layer in network.layers.values() if len(layer.incoming) > 1]
    branch_ends = {max((edge.config.source for edge in layer.incoming), key=order.index) for layer in joins}

    def draw(parameter: Parameter) -> np.ndarray:
        noise = generator.random(parameter.file_shape[::-1], np.float32).T  # This order uploads quickly.
        noise -= 0.5
        if parameter.role == "weight":
            return noise * np.float32((12 / len(noise)) ** 0.5)
        if parameter.role != "gamma":
            return noise / 5
        # At full scale, an untrained residual network magnifies rounding until no two bfloat16 gradients are alike.
        return (1 + noise) / (10 if parameter.owner.name in branch_ends else 1)

    return {parameter.name: draw(parameter) for parameter in network.parameters if not parameter.is_statistic}


def add_random_batch(model: schema.Model, network: Network, samples: int, path: Path) -> Arrays:
    """Returns the rows of each layer that is fed."""
    generator = np.random.default_rng(2)
    rows: Arrays = {}
    model.train_dataset.batch_size = samples
    with h5py.File(path, "w") as file:
        for layer in (layer for layer in network.inputs + network.outputs if not layer.config.tied_data):
            shape, name = (samples, layer.shape.size), str(len(rows))
            file[name] = rows[layer.name] = (
                generator.standard_normal(shape, np.float32)
                if layer.is_input and not layer.indices
                else random_targets(layer, samples, generator)
            )
            model.train_dataset.data_config.add(layer_name=layer.name, file_pattern=str(path), dataset_name=name)
    return {layer.name: rows[network.data_owner(layer).name] for layer in network.inputs + network.outputs}


def our_step(
    model: schema.Model, precision: str, weights: Arrays, module: TorchNetwork, arguments: argparse.Namespace
) -> Step:
    """Runs one step. With a learning rate of 1 and no momentum, the velocity after it is the gradient."""
    set_from(model, {"precision": precision.upper()})
    options = Options(fuse=not arguments.no_fuse, deterministic=arguments.deterministic)
    trainer = Trainer(model, get_device(arguments.device), options=options)
    counterparts, gradients = {parameter.name: parameter for parameter in module.tensors}, {}
    for parameter in trainer.network.parameters:
        trainer.store.write(parameter, Values(weights.get(parameter.name, parameter.constant_values)))
    trainer.train(1)
    for parameter in filter(lambda parameter: parameter.learns, trainer.network.parameters):
        velocity = trainer.store.read(parameter).velocity
        assert velocity is not None
        gradients[parameter.name] = module.shaped_like(counterparts[parameter.name], velocity)
    return Step(sum(accumulator.mean().loss for accumulator in trainer.accumulators), gradients)


def torch_step(module: TorchNetwork, network: Network, rows: Arrays, dtype: torch.dtype) -> Step:
    stored, device = torch.promote_types(dtype, torch.float32), next(module.parameters()).device
    layout = torch.channels_last if dtype == torch.bfloat16 else torch.contiguous_format
    module.zero_grad()
    module.to(stored)
    batch = {name: torch.from_numpy(values).to(device) for name, values in rows.items()}
    inputs = [
        batch[layer.name]
        if layer.indices
        else batch[layer.name].view(-1, layer.shape.channels, *layer.shape[:2]).to(dtype, memory_format=layout)
        for layer in network.inputs
    ]
    targets = [batch[layer.name] if layer.has_labels else batch[layer.name].to(stored) for layer in network.outputs]
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        losses = module(inputs, targets)
    module.objective(losses).backward()
    gradients = {
        parameter.name: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        for parameter, tensor in module.tensors.items()
        if parameter.learns
    }
    return Step(sum(loss.item() for loss in losses), gradients)


def compare(ours: Step, theirs: Step, reference: Step, truth: Step) -> workloads.Figures:
    """Returns the errors. A gradient that vanishes in `truth` is measured against the largest, and has no ratio."""
    norms = {name: gradient.norm().item() for name, gradient in truth.gradients.items()}
    largest = max(norms.values())
    real = [name for name, norm in norms.items() if norm > VANISHING * largest]
    if not real:
        raise ConvnetError("every gradient is 0, so there is nothing to compare.")

    def errors_of(step: Step) -> dict[str, float]:
        errors = {}
        for name, gradient in reference.gradients.items():
            distance = (step.gradients[name].double() - gradient).norm().item()
            errors[name] = math.inf if math.isnan(distance) else distance / (norms[name] if name in real else largest)
        return errors

    def pair(ours: float, theirs: float) -> workloads.Figures:
        return {"ours": float(f"{ours:.3g}"), "torch": float(f"{theirs:.3g}")}

    own, other = errors_of(ours), errors_of(theirs)
    ratios = {name: own[name] / max(other[name], 2**-24) for name in real}
    worst, most_apart = max(own, key=own.__getitem__), max(ratios, key=ratios.__getitem__)
    return {
        "loss": pair(*(abs(step.loss / reference.loss - 1) for step in (ours, theirs))),
        "median": pair(statistics.median(own.values()), statistics.median(other.values())),
        "worst": {"tensor": worst, **pair(own[worst], other[worst])},
        "worst_of_torch": float(f"{max(other.values()):.3g}"),
        "worst_ratio": {
            "tensor": most_apart,
            "ratio": round(ratios[most_apart], 2),
            **pair(own[most_apart], other[most_apart]),
        },
    }


def remove_kinks(model: schema.Model) -> None:
    for layer in model.layer:
        if enum_name(layer, "activation") in ("RECTIFIED_LINEAR", "LEAKY_RELU", "RELU6"):
            layer.activation = schema.Layer.SILU
    for edge in model.edge:
        if edge.edge_type == schema.Edge.MAXPOOL:
            edge.edge_type = schema.Edge.AVERAGE_POOL


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    began, device = time.perf_counter(), get_device(arguments.device)
    model = workloads.bare_model(name, optimizer=schema.Optimizer(epsilon=1))
    for layer in model.layer:
        layer.ClearField("dropprob")
    for edge in model.edge:
        edge.ClearField("stack_dropprob")
    if arguments.smooth:
        remove_kinks(model)
    network = Network(copy.deepcopy(model))
    max_samples = max(MAX_INPUTS // sum(layer.shape.size for layer in network.inputs), 2)
    samples = arguments.batch_size or min(workloads.batch_size_of(name, arguments), max_samples)
    weights = random_weights(network)
    rows = add_random_batch(model, network, samples, Path(tempfile.mkdtemp(dir=scratch), "batch.h5"))

    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.device(str(device).split()[0] if torch.cuda.is_available() else "cpu"):
        module = TorchNetwork(network)
    with torch.no_grad():
        for parameter, tensor in module.tensors.items():
            tensor.copy_(module.shaped_like(parameter, weights[parameter.name]))
    truth, single = (torch_step(module, network, rows, dtype) for dtype in (torch.float64, torch.float32))
    torch.cuda.empty_cache()
    figures: workloads.Figures = {"batch_size": samples, "tensors": len(truth.gradients), "loss": round(truth.loss, 6)}
    figures["float32"] = compare(our_step(model, "float32", weights, module, arguments), single, truth, truth)
    if isinstance(device, Gpu) and BFLOAT16 in device.chip.tensor_core_dtypes:  # Elsewhere, float16 replaces it.
        half = torch_step(module, network, rows, torch.bfloat16)
        figures["bfloat16"] = compare(our_step(model, "bfloat16", weights, module, arguments), half, single, truth)
    gc.collect()
    device.pool.release()
    return figures | {"seconds": round(time.perf_counter() - began, 1), "device": str(device)}


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, workloads.WORKLOADS, any_model=True)
    parser.add_argument("--smooth", action="store_true", help="use SiLU for every ReLU, and average every pool")
    workloads.report(parser, workloads.WORKLOADS, measure)
