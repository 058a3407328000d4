"""Writes AlexNet, ResNet-50 and Inception-v3, for ImageNet or any images that prepare.py has converted."""

import argparse
import sys
from pathlib import Path
from typing import Any

from convnet.builder import Builder
from convnet.support.errors import ConvnetError

COMMENT = "Written by build.py. Give it a folder of images, or run prepare.py for any data that it names."


def dataset(split: str, batch_size: int, normalization: str, is_random: bool = False) -> dict[str, Any]:
    images = {"layer_name": "input", "dataset_name": split, "image_size": 256}
    images |= {normalization: True, "mean_file": "imagenet.h5"}
    labels = {"layer_name": "output", "dataset_name": f"{split}_labels"}
    if is_random:
        images |= {"can_translate": True, "can_flip": True}
    streams = [stream | {"file_pattern": "imagenet.h5"} for stream in (images, labels)]
    return {
        "data_config": streams,
        "batch_size": batch_size,
        "pipeline_loads": True,
        "randomize_gpu": is_random or None,
    }


def new_builder(name: str, normalization: str, optimizer: dict[str, Any], **fields: Any) -> Builder:
    return Builder(
        name,
        precision="BFLOAT16",
        checkpoint_dir="runs",
        max_epochs=90,
        print_after_epochs=1,
        validate_after_epochs=1,
        save_after_epochs=10,
        optimizer={"final_momentum": 0.9, "decay_factor": 0.1} | optimizer,
        train_dataset=dataset("train", 256, normalization, is_random=True) if normalization else None,
        valid_dataset=dataset("validation", 50, normalization) if normalization else None,
        **fields,
    )


def alexnet(classes: int) -> Builder:
    """Builds Krizhevsky, Sutskever and Hinton's network, in one tower and with the recipe of Apache SINGA's example."""
    optimizer = {"epsilon": 0.01, "l2_decay": 5e-4, "epsilon_decay": "EXPONENTIAL_STEP", "epsilon_decay_epochs": 20}
    net = new_builder("alexnet", "normalize", optimizer, default_bias_optimizer={"epsilon": 0.02, "l2_decay": None})
    conv: dict[str, Any] = {"activation": "relu", "initialization": "DENSE_GAUSSIAN", "init_wt": 0.01}
    fc = conv | {"init_wt": 0.005, "init_bias": 1, "dropprob": 0.5}
    x = net.conv("conv1", net.input("input", 3, 227, 227), 96, 11, stride=4, **conv)
    x = net.response_norm("norm1", net.max_pool("pool1", x, 3, stride=2), 5)
    x = net.conv("conv2", x, 256, 5, padding=2, init_bias=1, **conv)
    x = net.response_norm("norm2", net.max_pool("pool2", x, 3, stride=2), 5)
    x = net.conv("conv3", x, 384, 3, padding=1, **conv)
    x = net.conv("conv4", x, 384, 3, padding=1, init_bias=1, **conv)
    x = net.conv("conv5", x, 256, 3, padding=1, init_bias=1, **conv)
    x = net.fc("fc6", net.max_pool("pool5", x, 3, stride=2), 4096, **fc)
    x = net.fc("fc7", x, 4096, **fc)
    net.fc("output", x, classes, activation="softmax", initialization="DENSE_GAUSSIAN", init_wt=0.01)
    return net


def resnet50(classes: int) -> Builder:
    """Builds He, Zhang, Ren and Sun's network as torchvision does (v1.5): a block's 3x3 convolution has the stride."""
    optimizer = {"epsilon": 0.1, "l2_decay": 1e-4, "momentum_form": "STANDARD"}
    optimizer |= {"epsilon_decay": "MILESTONES", "milestone_epochs": [30, 60]}
    net = new_builder("resnet50", "pixelwise_normalize", optimizer)

    def conv_bn(name: str, x: str, channels: int, size: int, **fields: Any) -> str:
        fields |= {"padding": size // 2, "batch_normalize": True, "initialization": "KAIMING_NORMAL_FAN_OUT"}
        return net.conv(name, x, channels, size, **fields)

    x = conv_bn("stem", net.input("input", 3, 224, 224), 64, 7, stride=2, activation="relu")
    x = net.max_pool("stem_pool", x, 3, stride=2, padding=1)
    for stage, (channels, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(1, blocks + 1):
            name, stride = f"block{stage}_{block}", 2 if stage > 1 and block == 1 else 1
            y = conv_bn(f"{name}a", x, channels, 1, activation="relu")
            y = conv_bn(f"{name}b", y, channels, 3, stride=stride, activation="relu")
            y = conv_bn(f"{name}c", y, 4 * channels, 1)
            if block == 1:
                x = conv_bn(f"{name}skip", x, 4 * channels, 1, stride=stride)
            x = net.add(name, [y, x], activation="relu")
    x = net.average_pool("pool", x)
    net.fc("output", x, classes, activation="softmax", initialization="KAIMING_UNIFORM", init_wt=0.408)
    return net


def inception_v3(classes: int) -> Builder:
    """Builds Szegedy et al.'s network as torchvision does, without the auxiliary head. It takes image folders."""
    optimizer = {"epsilon": 0.1, "l2_decay": 1e-4, "momentum_form": "STANDARD", "epsilon_decay": "COSINE"}
    net = new_builder("inception-v3", "", optimizer | {"warmup_epochs": 5})
    preprocessing = {"resize": 342, "mean": [0.5], "std": [0.5]}

    def chain(name: str, x: str, steps: str) -> str:
        """Adds a sequence of layers.

        `n/k` or `n/hxw` is n filters that keep the size, unless marked v (no padding) or s (no padding, stride 2).
        """
        for index, step in enumerate(steps.split(), 1):
            if step == "max":
                x = net.max_pool(f"{name}{index}", x, 3, stride=2)
            elif step == "average":
                x = net.average_pool(f"{name}{index}", x, 3, stride=1, padding=1, average_counts_padding=True)
            else:
                channels, size = step.rstrip("vs").split("/")
                height, width = int(size[0]), int(size[-1])
                window: dict[str, Any] = {"stride": 2} if step.endswith("s") else {}
                if step[-1].isdecimal():
                    window["padding"] = height // 2
                if width != height:
                    window |= {"kernel_size_x": width, "padding_x": width // 2}
                norm = {"batch_normalize": True, "bn_epsilon": 1e-3}
                x = net.conv(f"{name}{index}", x, int(channels), height, activation="relu", **window, **norm)
        return x

    def mixed(name: str, x: str, *branches: str, forked: str = "") -> str:
        """Adds an Inception block. The branches named in `forked` end in a 1x3 and a 3x1 convolution side by side."""
        ends = []
        for letter, steps in zip("abcd", branches, strict=False):
            end = chain(f"{name}_{letter}", x, steps)
            forks = [(f"{end}_across", "384/1x3"), (f"{end}_down", "384/3x1")] if letter in forked else []
            ends += [chain(fork, end, step) for fork, step in forks] or [end]
        return net.concat(name, ends)

    x = chain(
        "stem", net.input("input", 3, 299, 299, preprocessing=preprocessing), "32/3s 32/3v 64/3 max 80/1 192/3v max"
    )
    for name, pooled in (("mixed5b", 32), ("mixed5c", 64), ("mixed5d", 64)):
        x = mixed(name, x, "64/1", "48/1 64/5", "64/1 96/3 96/3", f"average {pooled}/1")
    x = mixed("mixed6a", x, "384/3s", "64/1 96/3 96/3s", "max")
    for name, c in (("mixed6b", 128), ("mixed6c", 160), ("mixed6d", 160), ("mixed6e", 192)):
        x = mixed(name, x, "192/1", f"{c}/1 {c}/1x7 192/7x1", f"{c}/1 {c}/7x1 {c}/1x7 {c}/7x1 192/1x7", "average 192/1")
    x = mixed("mixed7a", x, "192/1 320/3s", "192/1 192/1x7 192/7x1 192/3s", "max")
    for name in ("mixed7b", "mixed7c"):
        x = mixed(name, x, "320/1", "384/1", "448/1 384/3", "average 192/1", forked="bc")
    x = net.average_pool("pool", x, dropprob=0.2)
    net.fc("output", x, classes, activation="softmax", label_smoothing=0.1)
    return net


def networks(classes: int = 1000) -> list[Builder]:
    return [alexnet(classes), resnet50(classes), inception_v3(classes)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    try:
        for network in networks(parser.parse_args().classes):
            network.write(Path(__file__).with_name(f"{network.model.name}.pbtxt"), COMMENT, overwrite=True)
    except ConvnetError as error:
        sys.exit(f"error: {error}")
