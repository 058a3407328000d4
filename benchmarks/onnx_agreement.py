"""Compares torchvision's networks, as each of PyTorch's exporters writes them, with ONNX Runtime.

A JSON line for each family and exporter has the `error` of our import, and the `export_error` of ONNX Runtime on what
`convnet export` makes of that. An error is the largest difference over the largest output. The weights are random, and
scaled so that the outputs depend on the image: `signal` is the same measure between two images' outputs.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import torchvision
from comparisons import relative_error

import convnet
from convnet import cli

TOLERANCE = 1e-4
BATCH_SIZE = 3
EXPORTERS = ("legacy", "dynamo")
INCEPTION = {"aux_logits": False, "init_weights": False, "transform_input": True}
# Each entry is the torchvision model, its options and its input size.
FAMILIES: dict[str, tuple[str, dict[str, bool], int]] = {
    "inception_v3": ("inception_v3", INCEPTION, 299),
    "googlenet": ("googlenet", INCEPTION, 224),
    "resnet": ("resnet50", {}, 224),
    "vgg": ("vgg16", {}, 224),
    "alexnet": ("alexnet", {}, 224),
    "squeezenet": ("squeezenet1_1", {}, 224),
    "densenet": ("densenet121", {}, 224),
    "mobilenet_v2": ("mobilenet_v2", {}, 224),
}
VARIANTS: dict[str, tuple[str, dict[str, bool], int]] = {
    "inception_v3_plain": ("inception_v3", INCEPTION | {"transform_input": False}, 299),
    "vgg_bn": ("vgg11_bn", {}, 224),
    "densenet201": ("densenet201", {}, 224),
    "shufflenet_v2": ("shufflenet_v2_x0_5", {}, 224),
}


def random_images(side: int, seed: int) -> np.ndarray:
    """Returns noise over coarse blocks, so that the images still differ after any pooling."""
    rng, block = np.random.default_rng(seed), -(-side // 4)
    blocks = rng.standard_normal((BATCH_SIZE, 3, 4, 4)).repeat(block, 2).repeat(block, 3)[..., :side, :side]
    return (blocks + rng.standard_normal(blocks.shape)).astype(np.float32)


@torch.no_grad()
def random_model(family: str) -> Any:
    """Returns a model with random weights, in which each batch norm's statistics are near those of its input."""
    name, options, side = (FAMILIES | VARIANTS)[family]
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, **options).eval()

    def measure_statistics(norm: Any, inputs: Any) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        norm.running_mean.uniform_(0, 0.5).mul_(mean)
        norm.running_var.uniform_(0.8, 1.2).mul_(variance + mean**2 + 0.01)

    hooks = []
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)
            hooks.append(module.register_forward_pre_hook(measure_statistics))
        elif isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(module.weight)
        if getattr(module, "bias", None) is not None:
            module.bias.normal_(0, 0.2)
    model(torch.from_numpy(random_images(side, 0)))
    for hook in hooks:
        hook.remove()
    return model


def export(model: Any, x: np.ndarray, path: Path, exporter: str, fixed_batch: bool) -> None:
    options: dict[str, Any] = {"dynamo": exporter == "dynamo"}
    if not fixed_batch and exporter == "dynamo":
        options["dynamic_shapes"] = ({0: torch.export.Dim("batch")},)
    elif not fixed_batch:
        options["dynamic_axes"] = {"images": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.from_numpy(x),), path, input_names=["images"], verbose=False, **options)


def runtime_output(path: Path, x: np.ndarray) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: x})[-1]


def measure(family: str, exporter: str, arguments: argparse.Namespace) -> dict[str, Any]:
    x = random_images((FAMILIES | VARIANTS)[family][2], 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        theirs, ours = Path(folder, f"{family}.onnx"), Path(folder, "exported.onnx")
        export(random_model(family), x, theirs, exporter, arguments.fixed_batch)
        reference = runtime_output(theirs, x)
        start_time = time.perf_counter()
        network = convnet.load(theirs, device=arguments.device, precision="float32")
        seconds = time.perf_counter() - start_time
        error = relative_error(network.predict(x), reference)
        has_failed = cli.main(["export", str(theirs), "--output", str(ours)])
        export_error = np.inf if has_failed else relative_error(runtime_output(ours, x), reference)
    return {
        "family": family,
        "exporter": exporter,
        "error": error,
        "export_error": export_error,
        "signal": relative_error(reference[1], reference[0]),
        "load_s": round(seconds, 2),
        "agrees": error <= TOLERANCE and export_error <= TOLERANCE,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(FAMILIES | VARIANTS)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {names}; by default the first eight")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--exporter", choices=EXPORTERS, help="by default both")
    parser.add_argument("--fixed-batch", action="store_true", help="export with the batch size built in")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes work at once")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.families if name not in FAMILIES | VARIANTS]:
        parser.error(f"there is no family '{unknown[0]}'; the choices are {names}")
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // arguments.jobs, 1)))
    exporters = [arguments.exporter] if arguments.exporter else EXPORTERS
    jobs = [(family, exporter) for family in arguments.families or FAMILIES for exporter in exporters]
    all_agree = True
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for job, future in [(job, pool.submit(measure, *job, arguments)) for job in jobs]:
            failure = {"family": job[0], "exporter": job[1], "failure": repr(future.exception()), "agrees": False}
            figures = failure if future.exception() else future.result()
            print(json.dumps(figures), flush=True)
            all_agree &= bool(figures["agrees"])
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
