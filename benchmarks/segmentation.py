"""Trains segmentation networks on CamVid, and prints their mean IoU on its test images.

`unet` is the U-Net of unet.pbtxt with a softmax at each pixel, from scratch: AdamW (0.001, decay 0.01) with a cosine,
at batch 8 and mirrored at random. Its last weights are scored. `pretrained` is `convnet.train` with its defaults, which
chooses the weights on a held-out part of the training images.
"""

import argparse
import math
import tarfile
import time
from pathlib import Path

import workloads

import convnet
from convnet.data.contents import contents_of
from convnet.data.labeled import dataset_for
from convnet.data.tables.reader import DETECTED
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError

NAMES = ["unet", "pretrained"]
OPTIMIZER = {"optimizer_type": "ADAMW", "epsilon": 0.001, "l2_decay": 0.01, "epsilon_decay": "COSINE"}
PREPROCESSING = {"fit": "STRETCH", "mean": [0.42], "std": [0.3]}
PYTORCH_INITIALIZATION = {"initialization": "DENSE_UNIFORM_SQRT_FAN_IN", "init_wt": 1 / math.sqrt(3)}
BATCH_SIZE = 8


def unpacked(source: Path, scratch: Path) -> Path:
    """Returns the folder that has train/ and test/."""
    if source.is_dir():
        return source
    if not (source.is_file() and tarfile.is_tarfile(source)):
        raise ConvnetError(f"{source} is neither a folder nor a tar archive.")
    if not (folder := scratch / "data").exists():
        with tarfile.open(source) as archive:
            archive.extractall(folder, filter="data")
    return folder


def from_scratch(data: Path, arguments: argparse.Namespace) -> workloads.Figures:
    model, (height, width) = workloads.read_model("unet", arguments.precision), arguments.input_size
    set_from(model.layer[0], {"image_size_y": height, "image_size_x": width, "preprocessing": PREPROCESSING})
    output = {
        "num_channels": contents_of(data / "train", "segmentation", DETECTED).outputs,
        "activation": "PIXEL_SOFTMAX",
    }
    set_from(model.layer[-1], output | {"loss_function": None, "performance_metric": None})
    for edge in (edge for edge in model.edge if edge.HasField("initialization")):
        set_from(edge, PYTORCH_INITIALIZATION)
    optimizers = dict.fromkeys(("default_weight_optimizer", "default_bias_optimizer"), OPTIMIZER)
    set_from(model, {"seed": arguments.seed, "max_epochs": arguments.epochs, **optimizers})
    model.train_dataset.CopyFrom(dataset_for(Network(model), data / "train", is_for_training=True))
    model.valid_dataset.CopyFrom(dataset_for(Network(model), data / "test", is_for_training=False))
    model.train_dataset.batch_size, model.train_dataset.data_config[0].can_flip = BATCH_SIZE, True
    trainer = workloads.create_trainer(model, arguments)
    trainer.train(trainer.model.max_iter)
    (score,) = trainer.validate()
    return {"mean_iou": round(score.metric, 4), "device": str(trainer.device), "precision": str(trainer.precision)}


def pretrained(data: Path, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    net = convnet.train(
        arguments.backbone,
        data / "train",
        epochs=arguments.epochs,
        input_size=tuple(arguments.input_size),
        output=scratch / "run",
        seed=arguments.seed,
        device=arguments.device,
    )
    return {"mean_iou": round(net.evaluate(data / "test")["mean_iou"], 4), "backbone": arguments.backbone}


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    """Times the reading of the images, the compilation, the training and the scoring together."""
    data, start_time = unpacked(arguments.camvid, scratch), time.perf_counter()
    figures = from_scratch(data, arguments) if name == "unet" else pretrained(data, arguments, scratch)
    return figures | {"epochs": arguments.epochs, "seconds": round(time.perf_counter() - start_time, 1)}


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, NAMES)
    workloads.add_precision(parser)
    parser.add_argument(
        "--camvid",
        type=Path,
        required=True,
        metavar="PATH",
        help="an archive or a folder of {train,test}/{images,masks}",
    )
    parser.add_argument("--backbone", default="hf:timm/resnet18.a1_in1k", metavar="MODEL", help="for `pretrained`")
    parser.add_argument("--epochs", type=workloads.positive_int, default=60, metavar="N")
    parser.add_argument("--input-size", type=workloads.positive_int, nargs=2, default=[192, 256], metavar=("H", "W"))
    parser.add_argument("--seed", type=int, default=1)
    workloads.report(parser, NAMES, measure)
