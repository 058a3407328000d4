"""Writes resnet20.pbtxt, adder-resnet20.pbtxt and vgg-bn.pbtxt: networks for CIFAR-10, and for the benchmarks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from convnet.builder import Builder

COMMENT = "Written by build.py. Run prepare.py for the data."
WEIGHTS: dict[str, Any] = {"initialization": "KAIMING_UNIFORM", "init_wt": 0.408}  # PyTorch's default


def dataset(split: str, batch_size: int, is_random: bool = False) -> dict[str, Any]:
    images = {"layer_name": "input", "dataset_name": split, "pixelwise_normalize": True, "mean_file": "cifar10.h5"}
    labels = {"layer_name": "output", "dataset_name": f"{split}_labels"}
    if is_random:
        images |= {"crop_padding": 4, "can_translate": True, "can_flip": True}
    streams = [stream | {"file_pattern": "cifar10.h5"} for stream in (images, labels)]
    return {"data_config": streams, "batch_size": batch_size, "randomize_gpu": is_random or None}


def new_builder(name: str, batch_size: int, epochs: int = 30) -> Builder:
    return Builder(
        name,
        precision="BFLOAT16",
        checkpoint_dir="runs",
        max_epochs=epochs,
        print_after_epochs=1,
        validate_after_epochs=1,
        optimizer={
            "epsilon": 0.1,
            "epsilon_decay": "COSINE",
            "final_momentum": 0.9,
            "momentum_form": "STANDARD",
            "l2_decay": 5e-4,
        },
        train_dataset=dataset("train", batch_size, is_random=True),
        valid_dataset=dataset("test", 250),
    )


def conv_bn(net: Builder, name: str, x: str, channels: int, size: int, **fields: Any) -> str:
    return net.conv(name, x, channels, size, padding=size // 2, batch_normalize=True, **WEIGHTS, **fields)


def adder_bn(net: Builder, name: str, x: str, channels: int, size: int, **fields: Any) -> str:
    return net.adder(name, x, channels, size, padding=size // 2, batch_normalize=True, **fields)


def residual_body(net: Builder, layer: Callable[..., str]) -> str:
    """Adds the ResNet of He, Zhang, Ren and Sun, with a projection shortcut where a block halves the image."""
    x = conv_bn(net, "stem", net.input("input", 3, 32, 32), 16, 3, activation="relu")
    for stage, channels in enumerate((16, 32, 64), 1):
        for block in (1, 2, 3):
            name, stride = f"block{stage}_{block}", 2 if stage > 1 and block == 1 else 1
            y = layer(net, f"{name}a", x, channels, 3, stride=stride, activation="relu")
            y = layer(net, f"{name}b", y, channels, 3)
            if stride > 1:
                x = layer(net, f"{name}skip", x, channels, 1, stride=stride)
            x = net.add(name, [y, x], activation="relu")
    return net.average_pool("pool", x)


def resnet20() -> Builder:
    net = new_builder("resnet20", batch_size=256)
    net.fc("output", residual_body(net, conv_bn), 10, activation="softmax", **WEIGHTS)
    return net


def adder_resnet20() -> Builder:
    """Builds the AdderNet of Chen, Wang, Xu, Shi, Xu, Tian and Xu, whose first and last layers multiply.

    Its authors trained it for 400 epochs.
    """
    net = new_builder("adder-resnet20", batch_size=256, epochs=20)
    net.fc("output", residual_body(net, adder_bn), 10, batch_normalize=True, activation="softmax", **WEIGHTS)
    return net


def vgg_bn() -> Builder:
    """Builds Simonyan and Zisserman's thirteen convolutions, with batch norm and dropout."""
    net = new_builder("vgg-bn", batch_size=128)
    x = net.input("input", 3, 32, 32)
    stages = [(64, 2, 0.3), (128, 2, 0.4), (256, 3, 0.4), (512, 3, 0.4), (512, 3, 0.4)]
    for stage, (channels, depth, dropprob) in enumerate(stages, 1):
        for index in range(1, depth):
            x = conv_bn(net, f"conv{stage}_{index}", x, channels, 3, activation="relu", dropprob=dropprob)
        x = conv_bn(net, f"conv{stage}_{depth}", x, channels, 3, activation="relu")
        x = net.max_pool(f"pool{stage}", x, 2, dropprob=0.5 if stage == len(stages) else None)
    x = net.fc("hidden", x, 512, batch_normalize=True, has_no_bias=False, activation="relu", dropprob=0.5, **WEIGHTS)
    net.fc("output", x, 10, activation="softmax", **WEIGHTS)
    return net


def networks() -> list[Builder]:
    return [resnet20(), adder_resnet20(), vgg_bn()]


if __name__ == "__main__":
    for network in networks():
        network.write(Path(__file__).with_name(f"{network.model.name}.pbtxt"), COMMENT, overwrite=True)
