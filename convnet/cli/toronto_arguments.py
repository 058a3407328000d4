"""Declares the flags of Toronto ConvNet's tools. It imports nothing heavy."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from convnet.cli.arguments import (
    add_device,
    add_overwrite,
    add_precision,
    add_random_weights,
    add_run_options,
    count,
)

BOARD = "GPUs, a digit each; the first is used, or the CPU where there is none"


def _add_board(parser: ArgumentParser, dest: str = "board", help: str = BOARD) -> None:
    parser.add_argument("--board", "-b", dest=dest, type=_digits, default="", metavar="N", help=help)
    add_device(parser)


def _add_board_first(parser: ArgumentParser) -> None:
    parser.add_argument("board", type=_digits, metavar="BOARD", help=BOARD)
    add_device(parser)


def _add_ignored_board(parser: ArgumentParser) -> None:
    parser.add_argument("--board", "-b", dest="ignored_board", metavar="N", help="ignored")
    parser.add_argument("--device", default="cpu", metavar="D", help="cpu, cuda or cuda:N (default: cpu)")


def _add_file(parser: ArgumentParser, flag: str, metavar: str, help: str, required: bool = True) -> None:
    kind = _path if required else _path_or_none
    parser.add_argument(f"--{flag}", f"-{flag[0]}", type=kind, required=required, metavar=metavar, help=help)


def _add_training(parser: ArgumentParser, needs_data: bool = False) -> None:
    _add_file(parser, "model", "MODEL.pbtxt", "the network")
    _add_file(parser, "train", "TRAIN.pbtxt", "the data to train on", needs_data)
    _add_file(parser, "val", "VALID.pbtxt", "the data to validate on", False)
    add_precision(parser)
    add_run_options(parser)


def _add_train(parser: ArgumentParser) -> None:
    _add_training(parser)
    _add_board(parser)


def _add_train_cpu(parser: ArgumentParser) -> None:
    _add_training(parser)
    _add_ignored_board(parser)


def _add_train_data_parallel(parser: ArgumentParser) -> None:
    _add_training(parser, needs_data=True)
    _add_board(parser, dest="boards", help="GPUs, a digit each, and a rank on each")


def _add_extraction(parser: ArgumentParser, needs_config: bool) -> None:
    _add_file(parser, "model", "MODEL.pbtxt", "the network, or a run's saved model")
    parser.add_argument("--weights", type=_path, metavar="FILE", help="default: the model's newest finished run")
    add_random_weights(parser)
    _add_file(parser, "feature-config", "FILE", "the layers, the data and the output", needs_config)
    add_overwrite(parser)
    add_precision(parser)


def _add_extract(parser: ArgumentParser) -> None:
    _add_extraction(parser, needs_config=True)
    _add_board(parser)


def _add_extract_cpu(parser: ArgumentParser) -> None:
    _add_extraction(parser, needs_config=False)
    _add_ignored_board(parser)
    older = parser.add_argument_group("without a feature config", "The paths of images are read from standard input.")
    older.add_argument("--parameters", type=_path, metavar="PARAMS.h5", help="a checkpoint")
    older.add_argument("--mean", type=_path, metavar="MEANS.h5", help="has pixel_mean and pixel_std")
    older.add_argument("--output", type=_path, metavar="FOLDER", help="gets LAYER.txt, with a row for each image")
    older.add_argument("--layer", metavar="A,B")


def _add_compute_mean(parser: ArgumentParser) -> None:
    _add_file(parser, "data", "DATA.pbtxt", "a data config")
    _add_file(parser, "layer", "LAYER.pbtxt", "the input layer that it feeds")
    _add_file(parser, "output", "OUT.h5", "a file to name as mean_file")
    add_overwrite(parser)
    _add_board(parser)


def _add_image2hdf5(parser: ArgumentParser) -> None:
    _add_file(parser, "input", "LIST.txt", "the paths of images")
    _add_file(parser, "output", "OUT.h5", "gets `data`, with a row for each image")
    add_overwrite(parser)
    parser.add_argument("--bit-depth", type=count, metavar="N", help="how many bits 16-bit images use, such as 12")
    parser.add_argument("--image-column", metavar="C", help="the list's column of paths (default: detected)")
    parser.add_argument("--resize", "-s", type=count, default=256, metavar="N", help="the shorter side (default: 256)")
    parser.add_argument(
        "--crop", "-c", type=count, default=256, metavar="N", help="the center crop's side (default: 256)"
    )


def _add_video2hdf5(parser: ArgumentParser) -> None:
    _add_file(parser, "input", "VIDEO", "a video, or a .txt list of them")
    _add_file(parser, "output", "OUT.h5", "gets `data`, with a row for each frame")
    add_overwrite(parser)
    parser.add_argument("--width", "-w", type=count, default=256, metavar="N", help="default: 256")
    parser.add_argument("--height", "-h", type=count, default=256, metavar="N", help="default: 256")


def _add_grad_check(parser: ArgumentParser) -> None:
    _add_board_first(parser)
    parser.add_argument("model", type=_path, metavar="MODEL.pbtxt", help="a network with grad_check on some edges")
    parser.add_argument("output", type=_path, metavar="OUT.h5", help="gets both kinds of gradient")
    add_overwrite(parser)
    parser.add_argument("batch_size", type=count, nargs="?", default=128, metavar="BATCH", help="default: 128")


def _add_test_data_handler(parser: ArgumentParser) -> None:
    _add_board_first(parser)
    parser.add_argument("data", type=_path, metavar="DATA.pbtxt", help="a data config")
    parser.add_argument("layer", type=_path, metavar="LAYER.pbtxt", help="the input layer that it feeds")
    parser.add_argument("--output", type=_path, metavar="OUT.png", help="default: DATA_cases.png, in this folder")
    add_overwrite(parser)


def _add_pbtxt2dot(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=_path, metavar="MODEL.pbtxt", help="the network")
    parser.add_argument("output", type=_path, metavar="OUT.dot")
    add_overwrite(parser)


def _add_show_plots(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=_path, metavar="FOLDER", help="where the logs are")
    parser.add_argument("--output", type=_path, metavar="FILE", help="the file to write")
    add_overwrite(parser)


def _add_show_results(parser: ArgumentParser) -> None:
    parser.add_argument("scores", type=_path, metavar="SCORES", help="a .txt file, or an HDF5 file with `output`")
    parser.add_argument("--class-names", type=_path, metavar="FILE", help="default: class_names_CLS.txt")


def _add_demo(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=_path, metavar="MODEL.pbtxt", help="the network")
    parser.add_argument("parameters", type=_path, metavar="PARAMS.h5", help="a checkpoint")
    parser.add_argument("means", type=_path, metavar="MEANS.h5", help="has pixel_mean and pixel_std")
    add_device(parser)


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


# By name: the purpose, the arguments, and the function in `toronto_tools`.
TOOLS = {
    "train_convnet": ("Train a network.", _add_train, "train_convnet"),
    "train_convnet_cpu": ("Train a network on the CPU.", _add_train_cpu, "train_convnet"),
    "train_convnet_data_parallel": (
        "Train a network on a batch for each board.",
        _add_train_data_parallel,
        "train_convnet_data_parallel",
    ),
    "extract_representation": ("Write layers' states into an HDF5 file.", _add_extract, "extract_representation"),
    "extract_representation_cpu": ("Write layers' states, on the CPU.", _add_extract_cpu, "extract_representation"),
    "compute_mean": ("Write the means and standard deviations of a dataset.", _add_compute_mean, "compute_mean"),
    "image2hdf5": ("Pack images into an HDF5 file.", _add_image2hdf5, "image2hdf5"),
    "video2hdf5": ("Pack the frames of videos into an HDF5 file.", _add_video2hdf5, "video2hdf5"),
    "run_grad_check": ("Check gradients against central differences.", _add_grad_check, "run_grad_check"),
    "test_data_handler": (
        "Draw a batch of samples as the network gets it.",
        _add_test_data_handler,
        "test_data_handler",
    ),
    "pbtxt2dot": ("Write a network as a Graphviz graph.", _add_pbtxt2dot, "pbtxt2dot"),
    "show_plots": ("Plot 1 - metric from the logs in a folder.", _add_show_plots, "show_plots"),
    "show_results": ("Print the ten likeliest classes of each row.", _add_show_results, "show_results"),
    "run_convnet": ("Run the ConvNet class on random samples.", _add_demo, "run_convnet"),
}
