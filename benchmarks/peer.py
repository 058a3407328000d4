"""Times a step of each workload here and in PyTorch, on the same device. Prints a JSON line for each mode.

The mode `convnet` is run.py. On a GPU, PyTorch has bfloat16 autocast, channels-last tensors, cuDNN's autotuning, fused
SGD and its batch in place. `graph` replays its whole step as one CUDA graph, `compiled` adds torch.compile, and
`autotuned` that with max-autotune. On the CPU it runs `eager` in float32, in the faster of its two memory formats.
Today's networks are timm's. Inference is in bfloat16 with batch norm folded, on torchvision's ResNet and Inception.
"""

import argparse
import functools
import gc
import itertools
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import run
import workloads
from torch_network import TorchNetwork, torch

from convnet.data.synthetic import random_targets
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError
from cudamat.runtime.processes import allowed_cores

MODES = ("convnet", "eager", "graph", "compiled", "autotuned")


MakeStep = Callable[[torch.device, str, torch.memory_format], Callable[[], torch.Tensor]]


def library_module(name: str) -> torch.nn.Module | None:
    """Returns timm's or torchvision's version of a workload, or None if it must be built from our model."""
    workload = workloads.find(name)
    if workload and isinstance(architecture := workload.model, str):
        import timm

        return timm.create_model(architecture, **{"img_size": workloads.TIMM_SIZE} if "patch" in architecture else {})
    if not workloads.is_inference(name):
        return None
    from torchvision import models

    return models.inception_v3(aux_logits=False, init_weights=False) if "inception" in name else models.resnet50()


def inference_step(
    name: str, batch_size: int, device: torch.device, mode: str, layout: torch.memory_format
) -> Callable[[], torch.Tensor]:
    module, dtype = library_module(name), torch.bfloat16 if device.type == "cuda" else torch.float32
    assert module
    for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(module.eval().named_modules())):
        if isinstance(conv, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
            module.set_submodule(conv_name, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
            module.set_submodule(norm_name, getattr(norm, "act", torch.nn.Identity()))  # timm's hold their activation.
    module = compiled(module.requires_grad_(False).to(device, dtype, memory_format=layout), mode)
    shape = batch_size, *Network(workloads.bare_model(name)).inputs[0].shape.channels_first
    x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)
    return lambda: module(x)


def compiled(function: Callable[..., torch.Tensor], mode: str) -> Callable[..., torch.Tensor]:
    if mode not in ("compiled", "autotuned"):
        return function
    return torch.compile(function, mode="max-autotune-no-cudagraphs" if mode == "autotuned" else None)


def training_step(
    name: str, batch_size: int, device: torch.device, mode: str, layout: torch.memory_format
) -> Callable[[], torch.Tensor]:
    on_gpu, settings, generator = device.type == "cuda", workloads.TIMED_OPTIMIZER, np.random.default_rng(0)
    network = Network(workloads.bare_model(name))
    module = (library_module(name) or TorchNetwork(network)).to(device, memory_format=layout)
    dtype = torch.bfloat16 if on_gpu else torch.float32

    def data_for(layer: Layer) -> torch.Tensor:
        if layer.is_output or layer.indices:
            return torch.from_numpy(random_targets(layer, batch_size, generator)).to(device)
        shape = batch_size, *layer.shape.channels_first
        return torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)

    inputs, targets = [*map(data_for, network.inputs)], [*map(data_for, network.outputs)]
    trainable = [tensor for tensor in module.parameters() if tensor.requires_grad]
    optimizer = torch.optim.SGD(
        trainable, settings.epsilon, settings.final_momentum, weight_decay=settings.l2_decay, fused=True
    )

    def objective() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            if isinstance(module, TorchNetwork):
                return module.objective(module(inputs, targets))
            return torch.nn.functional.cross_entropy(module(inputs[0]), targets[0].flatten())

    loss_of_batch = compiled(objective, mode)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def median_ms(step: Callable[[], object], wait: Callable[[], None]) -> float:
    return run.median_ms(run.repeating(step), wait)


def time_on_gpu(make_step: MakeStep, device: torch.device, mode: str) -> workloads.Figures:
    used_before, start_time = torch.cuda.memory_allocated(), time.perf_counter()
    with torch.cuda.stream(torch.cuda.Stream()):  # Graph capture needs a warm-up on a side stream.
        step = make_step(device, mode, torch.channels_last)
        step()
        torch.cuda.synchronize()
        first_step = time.perf_counter() - start_time
        torch.cuda.reset_peak_memory_stats()  # Autotuning's workspaces do not count.
        for _ in range(2):
            step()
        peak = torch.cuda.max_memory_allocated() - used_before
    torch.cuda.synchronize()
    if mode != "eager":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    return {
        "ms": median_ms(step if mode == "eager" else graph.replay, torch.cuda.synchronize),
        "first_step_s": round(first_step, 2),
        "peak_mib": math.ceil(peak / 2**20),
        "device": f"cuda:{torch.cuda.current_device()} ({torch.cuda.get_device_name()})",
        "precision": "bfloat16",
    }


def time_on_cpu(make_step: MakeStep, device: torch.device, mode: str) -> workloads.Figures:
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        start_time = time.perf_counter()
        step = make_step(device, mode, layout)
        step()
        first_step = round(time.perf_counter() - start_time, 2)
        results.append((median_ms(step, lambda: None), first_step, str(layout).removeprefix("torch.")))
    figures: workloads.Figures = dict(zip(("ms", "first_step_s", "memory_format"), min(results), strict=True))
    return figures | {"device": "cpu", "precision": "float32", "threads": torch.get_num_threads()}


def time_ours(name: str, arguments: argparse.Namespace) -> workloads.Figures:
    """Runs run.py in a separate process, which shares no libraries or threads with PyTorch."""
    command = [sys.executable, run.__file__, name, *workloads.compile_flags(arguments), "--precision=bfloat16"]
    command.append(f"--batch-size={workloads.batch_size_of(name, arguments)}")
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(arguments.threads))
    child = subprocess.run(command, env=os.environ | threads, stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(child.returncode)
    return json.loads(child.stdout)


def choose_device(name: str | None) -> torch.device:
    name = name or os.environ.get("CUDAMAT_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (choices := ["cpu", *["cuda"] * bool(gpus), *gpus]):
        raise ConvnetError(f"this PyTorch has no device '{name}'; choose from {', '.join(choices)}.")
    if name in gpus:
        torch.cuda.set_device(name)
    return torch.device(name)


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> Iterator[workloads.Figures]:
    device = choose_device(arguments.device)
    arguments.device, on_gpu = str(device), device.type == "cuda"
    modes = arguments.modes or (MODES[:4] if on_gpu else MODES[:2])
    if "graph" in modes and not on_gpu:
        raise ConvnetError("the mode 'graph' needs a GPU.")
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.benchmark = True
    for mode in modes:
        if mode == "convnet":
            yield {"mode": mode, **time_ours(name, arguments)}
            continue
        time_step = time_on_gpu if on_gpu else time_on_cpu
        make_step = inference_step if workloads.is_inference(name) else training_step
        figures = time_step(functools.partial(make_step, name, workloads.batch_size_of(name, arguments)), device, mode)
        yield {"mode": mode, **figures, "torch": torch.__version__}
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def list_of_modes(text: str) -> list[str]:
    if not set(modes := text.split(",")) <= set(MODES):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(MODES)}, with commas between them")
    return modes


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, workloads.ALL_WORKLOADS, any_model=True)
    parser.add_argument("--modes", type=list_of_modes, help="default: all but autotuned; on the CPU, convnet,eager")
    cores = len(allowed_cores())
    parser.add_argument(
        "--threads", type=workloads.positive_int, default=cores, help="for both sides (default: every core)"
    )
    workloads.report(parser, workloads.ALL_WORKLOADS, measure)
