"""Runs PyTorch's side of photos_extract.py and photos_train.py.

It imports nothing of ours, because its whole process is timed. Its DataLoader has pinned memory and a worker on each
core, started before the network is built. Bytes go to the GPU and are normalized there, into 16-bit channels-last.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, models, transforms

EXTRACTION_BATCH = 128  # With larger batches, some workers are idle for a long time at the end.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def loader_for(dataset: datasets.ImageFolder, arguments: argparse.Namespace, **options: Any) -> DataLoader:
    is_pinned = arguments.device.type == "cuda"
    return DataLoader(dataset, num_workers=arguments.workers, pin_memory=is_pinned, prefetch_factor=2, **options)


def normalizer(mean: Any, std: Any, device: torch.device, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function that uploads and normalizes NHWC bytes, which are already channels-last."""
    shift, scale = (255 * torch.tensor(values, device=device) for values in (mean, std))
    return lambda pixels: ((pixels.to(device, non_blocking=True) - shift) / scale).to(dtype).permute(0, 3, 1, 2)


def model_file(model: str, name: str) -> Path:
    if (folder := Path(model.removeprefix("hf:")).expanduser()).is_dir():
        return folder / name
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(str(folder), name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(str(folder), name))


def extract(arguments: argparse.Namespace) -> None:
    """Extracts features. cuDNN's autotuning is off, because decoding is the bottleneck and tuning only adds time."""
    config = json.loads(model_file(arguments.model, "config.json").read_text())
    settings, device = config["pretrained_cfg"], arguments.device
    side, interpolation = settings["input_size"][1], transforms.InterpolationMode(settings["interpolation"])
    resize = transforms.Resize(math.floor(side / settings["crop_pct"]), interpolation)
    dataset = datasets.ImageFolder(
        arguments.folder, transforms.Compose([resize, transforms.CenterCrop(side), np.array])
    )
    batches = iter(loader_for(dataset, arguments, batch_size=EXTRACTION_BATCH))

    import h5py
    import timm
    from safetensors.torch import load_file

    dtype = torch.float16 if device.type == "cuda" else torch.float32
    network = timm.create_model(config["architecture"], num_classes=config["num_classes"]).eval()
    network.load_state_dict(load_file(model_file(arguments.model, "model.safetensors")))
    network.to(device, dtype, memory_format=torch.channels_last)
    normalize, first = normalizer(settings["mean"], settings["std"], device, dtype), 0
    with h5py.File(arguments.output, "w") as file, torch.inference_mode():
        file["filenames"] = [path.encode() for path, _ in dataset.samples]
        rows = file.create_dataset("global_pool", (len(dataset), network.num_features), np.float32)
        for pixels, _ in batches:
            features = network.global_pool(network.forward_features(normalize(pixels)))
            rows[first : first + len(pixels)] = features.float().cpu().numpy()
            first += len(pixels)


def train(arguments: argparse.Namespace) -> None:
    """Prints the seconds of the steps after the warm-up."""
    device, steps, on_gpu = arguments.device, arguments.warm_up + arguments.steps, arguments.device.type == "cuda"
    augment = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), np.array])
    dataset = datasets.ImageFolder(arguments.folder, augment)
    # One long epoch, which outlasts the timing: the workers neither pause nor stop within it.
    sampler = RandomSampler(dataset, num_samples=(steps + 4 * arguments.workers) * arguments.batch_size)
    batches = iter(loader_for(dataset, arguments, batch_size=arguments.batch_size, sampler=sampler))
    torch.backends.cudnn.benchmark = True
    network = models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, 0.9, weight_decay=5e-4, fused=True)
    forward = torch.compile(network) if arguments.compile else network
    normalize, times = normalizer(MEAN, STD, device, torch.bfloat16 if on_gpu else torch.float32), []
    for step, (pixels, labels) in zip(range(1, steps + 1), batches, strict=False):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(forward(normalize(pixels)), labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (arguments.warm_up, steps):
            if not math.isfinite(loss.item()):  # item() waits for the GPU.
                raise SystemExit("error: the loss is not finite.")
            times.append(time.perf_counter())
    print(times[1] - times[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("extract", "train"))
    parser.add_argument("folder")
    parser.add_argument("--device", type=torch.device, required=True)
    for flag in ("--workers", "--batch-size", "--warm-up", "--steps"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--model")
    parser.add_argument("--output")
    parser.add_argument("--compile", action="store_true")
    parsed = parser.parse_args()
    (extract if parsed.job == "extract" else train)(parsed)
