"""Exports torchvision's networks to ONNX, with random weights that keep the outputs dependent on the image."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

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
    "inception_v3_plain": ("inception_v3", INCEPTION | {"transform_input": False}, 299),
    "vgg_bn": ("vgg11_bn", {}, 224),
    "densenet201": ("densenet201", {}, 224),
    "shufflenet_v2": ("shufflenet_v2_x0_5", {}, 224),
}


def random_images(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns noise over coarse blocks, so that the images still differ after any pooling."""
    rng, block = np.random.default_rng(seed), -(-(side := shape[-1]) // 4)
    blocks = rng.standard_normal((*shape[:2], 4, 4)).repeat(block, 2).repeat(block, 3)[..., :side, :side]
    return (blocks + rng.standard_normal(shape)).astype(np.float32)


@torch.no_grad()
def random_model(family: str) -> Any:
    """Returns a model with random weights, in which each batch norm's statistics are near those of its input."""
    name, options, side = FAMILIES[family]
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
    model(torch.from_numpy(random_images((3, 3, side, side), 0)))
    for hook in hooks:
        hook.remove()
    return model


def export(family: str, path: Path, exporter: str, fixed_batch: bool) -> None:
    if family not in FAMILIES:
        raise ValueError(f"there is no file, folder or family '{family}'; the families are {', '.join(FAMILIES)}")
    model, side = random_model(family), FAMILIES[family][2]
    x = np.zeros((2, 3, side, side), np.float32)
    options: dict[str, Any] = {"dynamo": exporter == "dynamo"}
    if not fixed_batch and exporter == "dynamo":
        options["dynamic_shapes"] = ({0: torch.export.Dim("batch")},)
    elif not fixed_batch:
        options["dynamic_axes"] = {"images": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.from_numpy(x),), path, input_names=["images"], verbose=False, **options)
