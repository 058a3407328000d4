"""Compares one training step's gradients with PyTorch's, for imported networks with random weights.

A NAME is one of timm's, which is imported as hf:FOLDER, or onnx:NAME, which goes through an ONNX export. `onnx:unet` is
a small decoder. An error is the norm of a gradient's difference from PyTorch's in float64, over the norm of that.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np
import timm
import torch

from convnet.cli.arguments import PRECISIONS
from convnet.compiler.options import Options
from convnet.formats.draft import Imported
from convnet.formats.hub.model import read_hub
from convnet.formats.onnx.model import read_onnx
from convnet.formats.pbtxt.writer import set_from
from convnet.ir.parameters import Values
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device

NAMES = """efficientnet_b0 tf_efficientnetv2_b0 mobilenetv3_small_100 mobilenetv4_conv_small convnext_atto
convnextv2_atto regnety_002 seresnet18 onnx:resnetv2_50d_gn onnx:poolformer_s12 onnx:mixer_s16_224 onnx:unet"""
SAMPLES, SIDE, CLASSES = 4, 64, 10
VANISHING = 1e-6  # It is relative to the largest gradient. A bias before batch norm has only rounding errors.
# Our median error may be this many times PyTorch's in the same precision, or of the size of float32's rounding.
MAX_RATIO, NEGLIGIBLE = 3, 2e-5

Pairs = list[tuple[np.ndarray, np.ndarray]]  # Each pair is a parameter's values and their gradient.


class UNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        nn = torch.nn
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.Mish())
        self.middle = nn.Sequential(
            *(nn.Conv2d(8, 16, 3, 4), nn.InstanceNorm2d(16, affine=True), nn.PReLU(16)),
            *(nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.Hardswish(), nn.Upsample(scale_factor=2, mode="bilinear")),
        )
        self.head = nn.Sequential(nn.Conv2d(16, 12, 1), nn.PixelShuffle(2), nn.LogSoftmax(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return self.head(torch.cat([x, self.middle(x)], 1))


def randomized(module: torch.nn.Module) -> torch.nn.Module:
    """Makes all values distinct, so that they identify their parameters, and no scale of 0 hides a branch."""
    for parameter in module.parameters():
        if parameter.squeeze().ndim <= 1:
            parameter.data.uniform_(0.2, 0.5)
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
    return module


def smoothen(module: torch.nn.Module) -> None:
    """Replaces each ReLU with SiLU, so that rounding cannot carry a unit across a kink."""
    for parent in module.modules():
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.ReLU):
                setattr(parent, name, torch.nn.SiLU())


def through_onnx(module: torch.nn.Module, folder: Path) -> Imported:
    path, example = folder / "model.onnx", torch.randn(SAMPLES, 3, SIDE, SIDE)
    torch.onnx.export(module.eval(), (example,), path, dynamo=False, opset_version=17, do_constant_folding=False)
    return read_onnx(path)


def torch_gradients(module: torch.nn.Module, x: np.ndarray, targets: np.ndarray, dtype: torch.dtype) -> Pairs:
    stored = torch.promote_types(dtype, torch.float32)
    module.train().to(stored).zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        y = module(torch.from_numpy(x).to(stored))
    ((y.to(stored).flatten(1) - torch.from_numpy(targets)).square().sum() / 2 / SAMPLES).backward()
    used = (parameter for parameter in module.parameters() if parameter.grad is not None)
    return [(parameter.detach().float().numpy().copy(), parameter.grad.numpy().copy()) for parameter in used]


def our_gradients(imported: Imported, data: Path, device: str | None, precision: str) -> Pairs:
    """Runs one step. With a learning rate of 1 and no momentum, the velocity after it is the gradient."""
    network, model = imported.network, imported.network.model
    set_from(model, {"precision": precision, "default_weight_optimizer": {"epsilon": 1}})
    set_from(network.last_output.config, {"loss_function": "SQUARED_ERROR"})
    model.train_dataset.batch_size = SAMPLES
    for layer, name in ((network.inputs[0], "inputs"), (network.last_output, "targets")):
        layer.config.ClearField("preprocessing")
        model.train_dataset.data_config.add(layer_name=layer.name, file_pattern=str(data), dataset_name=name)
    trainer = Trainer(model, get_device(device), options=Options(deterministic=True))
    values = {p: p.as_columns(imported.weights[p.name]) for p in trainer.network.parameters}
    for parameter, columns in values.items():
        trainer.store.write(parameter, Values(columns))
    trainer.train(1)
    return [(columns, np.asarray(trainer.store.read(p).velocity)) for p, columns in values.items() if p.learns]


def by_values(pairs: Pairs) -> dict[bytes, np.ndarray]:
    """Sorts each gradient by its parameter's values, which then name it whatever its layout is."""
    orders = [np.lexsort((gradient.ravel(), values.ravel())) for values, gradient in pairs]
    return {v.ravel()[order].tobytes(): g.ravel()[order] for (v, g), order in zip(pairs, orders, strict=True)}


def compare(module: torch.nn.Module, imported: Imported, folder: Path, device: str | None, precision: str) -> dict:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((SAMPLES, 3, SIDE, SIDE), np.float32)
    targets = generator.standard_normal((SAMPLES, imported.network.last_output.shape.size), np.float32)
    with h5py.File(folder / "batch.h5", "w") as file:
        file.update(inputs=x.reshape(SAMPLES, -1), targets=targets)
    ours = by_values(our_gradients(imported, folder / "batch.h5", device, precision))
    peer = torch.bfloat16 if precision == "bfloat16" else torch.float32
    theirs, truth = (by_values(torch_gradients(module, x, targets, dtype)) for dtype in (peer, torch.float64))
    norms = {key: np.linalg.norm(gradient) for key, gradient in truth.items()}
    keys = [key for key in truth if key in ours and norms[key] > VANISHING * max(norms.values())]
    own, other = ([np.linalg.norm(side[key] - truth[key]) / norms[key] for key in keys] for side in (ours, theirs))
    figures: dict = {"tensors": len(truth), "not_trained": len(truth.keys() - ours.keys())}
    for name, summary in (("median", np.median), ("worst", np.max)):
        figures[name] = {"ours": float(f"{summary(own):.2g}"), "torch": float(f"{summary(other):.2g}")}
    limits = np.maximum(MAX_RATIO * np.array([np.median(other), np.max(other)]), [NEGLIGIBLE, 50 * NEGLIGIBLE])
    is_close = np.median(own) <= limits[0] and np.max(own) <= limits[1]
    return figures | {"agrees": bool(is_close and not figures["not_trained"])}


def measure(name: str, folder: Path, device: str | None, precision: str, smooth: bool) -> dict:
    torch.manual_seed(0)
    architecture = name.removeprefix("onnx:")
    size = {"img_size": SIDE} if architecture.endswith("_224") else {}
    module = randomized(UNet() if name == "onnx:unet" else timm.create_model(architecture, num_classes=CLASSES, **size))
    if name != architecture:
        if smooth:
            smoothen(module)
        return compare(module, through_onnx(module, folder), folder, device, precision)
    timm.models._hub.save_for_hf(module, folder, safe_serialization=True)
    return compare(module, read_hub(f"hf:{folder}", (SIDE, SIDE)), folder, device, precision)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split(), metavar="NAME")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=[name for name in PRECISIONS if name != "float16"], default="float32")
    parser.add_argument("--smooth", action="store_true", help="replace ReLU with SiLU in an onnx:NAME")
    arguments, agreed = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(name, Path(folder), arguments.device, arguments.precision, arguments.smooth)
        print(json.dumps({"model": name} | figures), flush=True)
        agreed.append(figures["agrees"])
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
