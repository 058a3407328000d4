"""Writes unet.pbtxt: a small U-Net, after Ronneberger, Fischer and Brox, that marks the discs in an image."""

from pathlib import Path
from typing import Any

from convnet.builder import Builder

COMMENT = "Written by build.py. Run prepare.py for the data, and then: convnet train unet.pbtxt"
SIDE, WIDTHS = 32, (8, 16, 32)


def dataset(split: str, batch_size: int, is_random: bool = False) -> dict[str, Any]:
    names = {"input": split, "output": f"{split}_masks"}
    streams = [{"layer_name": layer, "file_pattern": "shapes.h5", "dataset_name": names[layer]} for layer in names]
    return {"data_config": streams, "batch_size": batch_size, "randomize_gpu": is_random or None}


def block(net: Builder, name: str, x: str, channels: int) -> str:
    for part in "ab":
        x = net.conv(f"{name}_{part}", x, channels, 3, padding=1, batch_normalize=True, activation="relu")
    return x


def unet() -> Builder:
    net = Builder(
        "unet",
        precision="BFLOAT16",
        checkpoint_dir="runs",
        max_epochs=5,
        print_after_epochs=1,
        validate_after_epochs=1,
        optimizer={"optimizer_type": "ADAM", "epsilon": 0.01, "epsilon_decay": "COSINE"},
        train_dataset=dataset("train", 16, is_random=True),
        valid_dataset=dataset("test", 50),
    )
    x, skips = net.input("input", 3, SIDE, SIDE), []
    for level, channels in enumerate(WIDTHS[:-1], 1):
        skips.append((level, channels, block(net, f"down{level}", x, channels)))
        x = net.max_pool(f"pool{level}", skips[-1][2], 2)
    x = block(net, "bottom", x, WIDTHS[-1])
    for level, channels, skip in reversed(skips):
        x = net.op(f"double{level}", x, "conv_transpose", channels=channels, kernel_size=2, stride=2)
        x = block(net, f"up{level}", net.concat(f"join{level}", [skip, x]), channels)
    mask = {"loss_function": "CROSS_ENTROPY_BINARY", "performance_metric": "CLASSIFICATION_BINARY"}
    net.conv("output", x, 1, 1, activation="logistic", init_bias=-2, **mask)  # Most pixels are background.
    return net


def networks() -> list[Builder]:
    return [unet()]


if __name__ == "__main__":
    for network in networks():
        network.write(Path(__file__).with_name(f"{network.model.name}.pbtxt"), COMMENT, overwrite=True)
