"""Runs timm's side of fine_tuning.py: a plain fine-tuning loop, which prints its accuracy on TEST.

It imports nothing of ours, because its whole process is timed. It takes random resized crops and flips, and runs AdamW
with half an epoch of warm-up and a cosine, in bfloat16 and channels-last on a GPU, with a worker on each core.
"""

import argparse
import json
import math
import os

import numpy as np
import timm
import torch
from photos_peer import model_file, normalizer
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

MIN_CROP_AREA, WEIGHT_DECAY, LABEL_SMOOTHING, TEST_BATCH = 0.6, 0.01, 0.1, 256
LR_WITH_BATCH_NORM, LR_WITHOUT = 1e-3, 1e-4


def main(arguments: argparse.Namespace) -> None:
    config = json.loads(model_file(arguments.model, "config.json").read_text())
    settings, device, on_gpu = config["pretrained_cfg"], arguments.device, arguments.device.type == "cuda"
    side, mode = (
        arguments.input_size or settings["input_size"][1],
        transforms.InterpolationMode(settings["interpolation"]),
    )
    random = [
        transforms.RandomResizedCrop(side, (MIN_CROP_AREA, 1), interpolation=mode),
        transforms.RandomHorizontalFlip(),
    ]
    centered = [transforms.Resize(math.floor(side / settings["crop_pct"]), mode), transforms.CenterCrop(side)]
    train = datasets.ImageFolder(arguments.train, transforms.Compose([*random, np.array]))
    test = datasets.ImageFolder(arguments.test, transforms.Compose([*centered, np.array]))
    loading = {"num_workers": len(os.sched_getaffinity(0)), "pin_memory": on_gpu}
    batches = DataLoader(train, arguments.batch_size, shuffle=True, drop_last=True, persistent_workers=True, **loading)

    torch.manual_seed(1)
    network = timm.create_model(config["architecture"], num_classes=config["num_classes"])
    network.load_state_dict(load_file(model_file(arguments.model, "model.safetensors")))
    network.reset_classifier(len(train.classes))
    network.to(device, memory_format=torch.channels_last)
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())
    lr = arguments.lr or (LR_WITH_BATCH_NORM if has_batch_norm else LR_WITHOUT)
    optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=WEIGHT_DECAY, fused=on_gpu)
    steps, warm_up = arguments.epochs * len(batches), max(len(batches) // 2, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    normalize = normalizer(settings["mean"], settings["std"], device, torch.bfloat16 if on_gpu else torch.float32)
    for _ in range(arguments.epochs):
        for pixels, labels in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                logits, labels = network(normalize(pixels)), labels.to(device, non_blocking=True)
                loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    network.eval()
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        found = [network(normalize(pixels)).argmax(1) for pixels, _ in DataLoader(test, TEST_BATCH, **loading)]
    print((torch.cat(found).cpu() == torch.tensor(test.targets)).float().mean().item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--device", type=torch.device, required=True)
    for flag in ("--epochs", "--batch-size", "--input-size"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--lr", type=float)
    main(parser.parse_args())
