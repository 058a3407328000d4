"""Declares the flags of Toronto ConvNet's tools. It imports nothing heavy."""

import os
from argparse import ArgumentTypeError
from pathlib import Path

from convnet.cli.arguments import (
    BIT_DEPTH,
    DEVICE,
    INFERENCE_PRECISION,
    OVERWRITE,
    PRECISION,
    RANDOM_WEIGHTS,
    RUN_OPTIONS,
    Argument,
    Commands,
    Group,
    count,
)


def _digits(text: str) -> str:
    if text.strip("0123456789"):
        raise ArgumentTypeError(f"'{text}' is not a string of one-digit GPU ids, such as 0 or 012")
    return text


def _path(text: str) -> Path:
    """Returns the path with its ~ expanded, which a shell does not do in --model=~/net.pbtxt."""
    if not text:
        raise ArgumentTypeError("it is empty; name a file")
    return Path(os.path.expanduser(text))


def _path_or_none(text: str) -> Path | None:
    """Returns None for an empty value, since Toronto ConvNet takes --val= to mean no file."""
    return _path(text) if text else None


def _file(flag: str, metavar: str, help: str, required: bool = True) -> Argument:
    kind = _path if required else _path_or_none
    return Argument(f"--{flag}", f"-{flag[0]}", type=kind, required=required, metavar=metavar, help=help)


def _board(dest: str, help: str) -> list[Argument]:
    return [Argument("--board", "-b", dest=dest, type=_digits, default="", metavar="N", help=help), DEVICE]


def _training(needs_data: bool) -> list[Argument]:
    return [
        _file("model", "MODEL.pbtxt", "the network"),
        _file("train", "TRAIN.pbtxt", "the data to train on", needs_data),
        _file("val", "VALID.pbtxt", "the data to validate on", required=False),
        PRECISION,
        *RUN_OPTIONS,
    ]


def _extraction(needs_config: bool) -> list[Argument]:
    return [
        _file("model", "MODEL.pbtxt", "the network, or a run's saved model"),
        Argument("--weights", type=_path, metavar="FILE", help="default: the model's newest finished run"),
        RANDOM_WEIGHTS,
        _file("feature-config", "FILE", "the layers, the data and the output", needs_config),
        OVERWRITE,
        INFERENCE_PRECISION,
    ]


BOARD_HELP = "GPUs, a digit each; the first is used, or the CPU where there is none"
LAYER_HELP = "the fields of the input layer that it feeds; the size defaults to the stream's"
BOARD = _board("board", BOARD_HELP)
BOARD_FIRST = [Argument("board", type=_digits, metavar="BOARD", help=BOARD_HELP), DEVICE]
IGNORED_BOARD = [
    Argument("--board", "-b", dest="ignored_board", metavar="N", help="ignored"),
    Argument("--device", default="cpu", metavar="D", help="cpu, cuda or cuda:N (default: cpu)"),
]
MODEL = Argument("model", type=_path, metavar="MODEL.pbtxt", help="the network")

# Each tool is run by its function in `toronto_tools`. One that ends in _cpu differs only in its arguments.
TOOLS: Commands = {
    "train_convnet": ("Train a network.", [*_training(needs_data=False), *BOARD]),
    "train_convnet_cpu": ("Train a network on the CPU.", [*_training(needs_data=False), *IGNORED_BOARD]),
    "train_convnet_data_parallel": (
        "Train a network on a batch for each board.",
        [*_training(needs_data=True), *_board("boards", "GPUs, a digit each, and a rank on each")],
    ),
    "extract_representation": ("Write layers' states into an HDF5 file.", [*_extraction(needs_config=True), *BOARD]),
    "extract_representation_cpu": (
        "Write layers' states, on the CPU.",
        [
            *_extraction(needs_config=False),
            *IGNORED_BOARD,
            Group(
                "image list",
                "Without a feature config, the paths of images are read from standard input. Each image is scaled to "
                "cover the input, or 256x256 for an input of 224x224, and its center is cropped.",
                Argument("--parameters", type=_path, metavar="PARAMS.h5", help="a checkpoint"),
                Argument("--mean", type=_path, metavar="MEANS.h5", help="has pixel_mean and pixel_std"),
                Argument("--output", type=_path, metavar="FOLDER", help="gets LAYER.txt, with a row for each image"),
                Argument("--layer", metavar="A,B", help="the layers to write"),
            ),
        ],
    ),
    "compute_mean": (
        "Write the means and standard deviations of a dataset.",
        [
            _file("data", "DATA.pbtxt", "a data config"),
            _file("layer", "LAYER.pbtxt", LAYER_HELP),
            _file("output", "OUT.h5", "a file to name as mean_file"),
            OVERWRITE,
            *BOARD,
        ],
    ),
    "image2hdf5": (
        "Pack images into an HDF5 file.",
        [
            _file("input", "LIST.txt", "the paths of images"),
            _file("output", "OUT.h5", "gets the uint8 dataset `data`, with a row for each image"),
            OVERWRITE,
            BIT_DEPTH,
            Argument("--image-column", metavar="C", help="the list's column of paths (default: detected)"),
            Argument("--resize", "-s", type=count, default=256, metavar="N", help="the shorter side (default: 256)"),
            Argument(
                "--crop", "-c", type=count, default=256, metavar="N", help="the center crop's side (default: 256)"
            ),
        ],
    ),
    "video2hdf5": (
        "Pack the frames of videos into an HDF5 file (needs the video extra).",
        [
            _file("input", "VIDEO", "a video, or a .txt list of them"),
            _file("output", "OUT.h5", "gets the uint8 `data`, with a row for each frame, and `data_frames_per_video`"),
            OVERWRITE,
            Argument("--width", "-w", type=count, default=256, metavar="N", help="default: 256"),
            Argument("--height", "-h", type=count, default=256, metavar="N", help="default: 256"),
        ],
    ),
    "run_grad_check": (
        "Check gradients against central differences.",
        [
            *BOARD_FIRST,
            Argument("model", type=_path, metavar="MODEL.pbtxt", help="a network with grad_check on some edges"),
            Argument("output", type=_path, metavar="OUT.h5", help="gets both kinds of gradient"),
            OVERWRITE,
            Argument("batch_size", type=count, nargs="?", default=128, metavar="BATCH", help="samples (default: 128)"),
        ],
    ),
    "test_data_handler": (
        "Draw up to 100 samples and their views, as the network gets them.",
        [
            *BOARD_FIRST,
            Argument("data", type=_path, metavar="DATA.pbtxt", help="a data config"),
            Argument("layer", type=_path, metavar="LAYER.pbtxt", help=LAYER_HELP),
            Argument("--output", type=_path, metavar="OUT.png", help="default: DATA_cases.png, in this folder"),
            OVERWRITE,
        ],
    ),
    "pbtxt2dot": (
        "Write a network as a Graphviz graph.",
        [MODEL, Argument("output", type=_path, metavar="OUT.dot", help="the file to write"), OVERWRITE],
    ),
    "show_plots": (
        "Plot 1 - metric from the logs in a folder.",
        [
            Argument("directory", type=_path, metavar="FOLDER", help="where the logs are"),
            Argument("--output", type=_path, metavar="FILE", help="default: plots.html in that folder"),
            OVERWRITE,
        ],
    ),
    "show_results": (
        "Print the ten likeliest classes of each row.",
        [
            Argument("scores", type=_path, metavar="SCORES", help="a .txt file, or an HDF5 file with `output`"),
            Argument(
                "--class-names",
                type=_path,
                metavar="FILE",
                help="default: class_names_CLS.txt, here or beside the scores",
            ),
        ],
    ),
    "run_convnet": (
        "Run the ConvNet class on 128 random samples, and print the layers' shapes and the output.",
        [
            MODEL,
            Argument("parameters", type=_path, metavar="PARAMS.h5", help="a checkpoint; with a data config, it trains"),
            Argument("means", type=_path, metavar="MEANS.h5", help="has pixel_mean and pixel_std"),
            DEVICE,
        ],
    ),
}
