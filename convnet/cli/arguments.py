"""Declares the arguments of each subcommand. It imports nothing heavy."""

import contextlib
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convnet.support.tasks import TASKS

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")
FITS = ("crop", "stretch", "letterbox")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest", "corner_bilinear")
MAX_TEMPERATURE = 1_000_000


class Argument:
    """Holds what `add_argument` takes, so that several commands can list the same argument."""

    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags, self.settings = flags, settings

    def add_to(self, parser: _ActionsContainer) -> None:
        parser.add_argument(*self.flags, **self.settings)


class Group:
    """Holds arguments that --help shows under a title of their own."""

    def __init__(self, title: str, description: str, *arguments: Argument) -> None:
        self.title, self.description, self.arguments = title, description, arguments

    def add_to(self, parser: _ActionsContainer) -> None:
        add_arguments(parser.add_argument_group(self.title, self.description), self.arguments)


Commands = dict[str, tuple[str, Sequence[Argument | Group]]]  # each command's purpose and arguments, by its name


def add_arguments(parser: _ActionsContainer, arguments: Sequence[Argument | Group]) -> None:
    for argument in arguments:
        argument.add_to(parser)


def arguments_for(command: str, **given: object) -> Namespace:
    """Returns a subcommand's arguments, with the default of each one that is not `given`."""
    parser = ArgumentParser()
    add_arguments(parser, COMMANDS[command][1])
    return Namespace(**vars(parser.parse_args(["MODEL"])) | given)


def switch(flag: str, help: str) -> Argument:
    return Argument(flag, action="store_true", help=help)


def count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 11 and 0 < int(text) < 2**31):
        raise ArgumentTypeError(f"'{text}' is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _devices(text: str) -> list[str]:
    words = [word.strip() for word in text.lower().split(",")]
    if not all(re.fullmatch(r"cpu|(cuda:)?[0-9]{1,6}", word) for word in words):
        raise ArgumentTypeError(f"'{text}' is not a list of GPUs, such as 0,1 or cuda:0,cuda:1, or of cpu")
    return [word if word == "cpu" else f"cuda:{int(word.removeprefix('cuda:'))}" for word in words]


def _seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20):
        raise ArgumentTypeError(f"'{text}' is not a whole number from 0, of up to 20 digits")
    return int(text)


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= MAX_TEMPERATURE:
            return float(text)
    raise ArgumentTypeError(f"'{text}' is not a number from 0 to {MAX_TEMPERATURE}, such as 0.8")


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().replace(",", "x").partition("x")
    return count(height), count(width or height)


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"'{text}' is not a list of numbers, such as 0.5,0.5,0.5") from None


def _class_weights(text: str) -> str | list[float]:
    return text.lower() if text.lower() == "balanced" else _numbers(text)


def _fixed_precision(text: str) -> str:
    if text.lower() == "auto":
        raise ArgumentTypeError("auto is for extract and predict; here, name a precision such as bfloat16 or float32")
    return text.lower()


DEVICE = Argument(
    "--device", metavar="D", help="cpu, cuda or cuda:N (default: CUDAMAT_DEVICE, else a GPU, else the CPU)"
)
DEVICES = Argument(
    "--devices", type=_devices, metavar="D,D", help="start a process on each: GPUs such as 0,1,2,3, or cpu,cpu"
)
PRECISION = Argument(
    "--precision", type=_fixed_precision, choices=PRECISIONS, help="overrides the model's; float16 cannot train"
)
INFERENCE_PRECISION = Argument(
    "--precision",
    type=str.lower,
    choices=("auto", *PRECISIONS),
    help="auto uses float16 on a GPU if that passes a check against float32 (default: a .pbtxt's own, else auto)",
)
ENGINE = Argument("--engine", metavar="E", help="what runs convolutions: native, cudnn or auto (default: auto)")
OVERWRITE = switch("--overwrite", "replace the output, whatever wrote it")
RANDOM_WEIGHTS = switch("--random-weights", "use the weights that training would start from")
BIT_DEPTH = Argument("--bit-depth", type=count, metavar="N", help="how many bits 16-bit images use, such as 12")
CLASS_NAMES = Argument(
    "--class-names", type=Path, metavar="FILE", help="a name on each line, or a table of indices and names"
)

OWN_MODEL = [Argument("model", type=Path, metavar="MODEL.pbtxt", help="the network"), DEVICE, PRECISION, ENGINE]
ANY_MODEL = [
    Argument("model", metavar="MODEL", help="a .pbtxt, .onnx or Darknet .cfg file, a run's folder, or hf:timm/NAME"),
    Argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a checkpoint, a folder of runs, or Darknet's .weights (default: the model's newest finished run)",
    ),
    Argument("--input-size", type=_size, metavar="H[xW]", help="replaces the height and width of the input"),
]
COMPILER_OPTIONS = [
    switch("--deterministic", "pick tiles without timing them, so that runs repeat bit for bit"),
    switch("--no-fuse", "run each operation on its own, which is slower"),
]
RUN_OPTIONS = [
    Argument("--max-iter", type=count, metavar="N", help="batches in all; overrides the model's"),
    switch("--resume", "continue the model's newest run, if it has one"),
    switch("--allow-changed-data", "resume although the data has changed"),
    *COMPILER_OPTIONS,
]
PREPROCESSING = Group(
    "preprocessing",
    "Each overrides the model's own.",
    Argument("--preset", type=str.lower, metavar="NAME", help="a common preprocessing, such as imagenet"),
    Argument("--resize", type=count, metavar="N", help="the shorter side before the center crop"),
    Argument("--fit", type=str.lower, choices=FITS, help="how an image of another shape is fitted"),
    Argument("--interpolation", type=str.lower, choices=INTERPOLATIONS),
    Argument("--mean", type=_numbers, metavar="M,M,M", help="the input is (pixel / 255 - mean) / std"),
    Argument("--std", type=_numbers, metavar="S,S,S", help="both are in the order of the channels"),
    Argument("--bgr", action="store_true", default=None, help="the channels are blue, green, red"),
    BIT_DEPTH,
)
RECIPE = Group(
    "recipe",
    "Each overrides the model's own, or the default recipe.",
    Argument("--epochs", type=float, metavar="N", help="passes over the training data"),
    Argument("--lr", type=float, metavar="R", help="the peak learning rate of every layer"),
    Argument("--weight-decay", type=float, metavar="D"),
    Argument("--layer-decay", type=float, metavar="F", help="the factor between successive depths' learning rates"),
    Argument(
        "--freeze",
        nargs="?",
        const=True,
        metavar="LAYER",
        help="this layer and all before it (default: all but the head)",
    ),
    Argument("--hold-out", type=float, metavar="F", help="the fraction of TRAIN to validate on, without VALID"),
    Argument("--early-stopping", type=int, metavar="N", help="stop after so many validations without a better one"),
    Argument("--ema-decay", type=float, metavar="F", help="validate and keep a moving average of the weights"),
    Argument("--accumulate-steps", type=count, metavar="N", help="batches for each update"),
    Argument("--class-weights", type=_class_weights, metavar="W,W", help="one for each class, or `balanced`"),
    Argument("--label-smoothing", type=float, metavar="F"),
    Argument("--flip", action="store_true", default=None, help="mirror half the images"),
    Argument("--min-crop-area", type=float, metavar="F", help="of a random crop; 1 turns cropping off"),
    Argument("--color-jitter", type=float, metavar="F", help="such as 0.4"),
    Argument("--trivial-augment", action="store_true", default=None),
    Argument("--random-erasing", type=float, metavar="P", help="its probability, such as 0.25"),
    Argument("--mixup", type=float, metavar="ALPHA", help="such as 0.2"),
    Argument("--cutmix", type=float, metavar="ALPHA", help="such as 1"),
    Argument("--mix-probability", type=float, metavar="P", help="the fraction of steps that are mixed"),
    Argument("--seed", type=_seed, metavar="N"),
)
TABLES = "tables", "Name a column by its header, or by its number from 1."
IMAGE_COLUMN = Argument("--image-column", metavar="C", help="the column of image paths or ids (default: detected)")
COLUMNS = Group(
    *TABLES,
    IMAGE_COLUMN,
    Argument("--label-column", metavar="C", help="the labels' column, or several: A,B (default: detected)"),
)
IMAGE_OPTIONS: list[Argument | Group] = [
    Argument("--batch-size", type=count, metavar="N", help="images at a time; it changes results by rounding alone"),
    switch("--ten-crop", "average over five crops and their mirror images"),
    switch("--skip-bad", "leave out images that cannot be read, and list them"),
    Group(*TABLES, IMAGE_COLUMN),
    PREPROCESSING,
]

COMMANDS: Commands = {
    "init": (
        "Write a starter network and its data configs, for a folder of images.",
        [
            Argument("images", metavar="PHOTOS", help="a folder of class folders, or a list of `path label`"),
            Argument(
                "valid",
                nargs="?",
                metavar="VALID",
                help="images to validate on, likewise (default: a tenth of each class)",
            ),
            Argument("--output", default=".", metavar="FOLDER", help="where the files go (default: here)"),
            Argument(
                "--input-size",
                type=_size,
                metavar="H[xW]",
                help="default: the images' median shorter side, from 8 to 64",
            ),
            OVERWRITE,
            BIT_DEPTH,
            COLUMNS,
        ],
    ),
    "train": (
        "Train a network, or fine-tune a pretrained one.",
        [
            *ANY_MODEL,
            *OWN_MODEL[1:],
            Argument(
                "train",
                type=Path,
                nargs="?",
                metavar="TRAIN",
                help="a data config, a folder or table of labeled images, or a text (default: the model's own)",
            ),
            Argument("valid", type=Path, nargs="?", metavar="VALID", help="the data to validate on, likewise"),
            Argument("--task", type=str.lower, choices=TASKS, help="default: what the data makes clear"),
            Argument("--output", type=Path, metavar="FOLDER", help="for the run's files (default: in runs/)"),
            DEVICES,
            *RUN_OPTIONS,
            Argument("--batch-size", type=count, metavar="N", help="overrides the training data's"),
            switch("--skip-bad", "skip images that cannot be read"),
            RECIPE,
            PREPROCESSING,
            COLUMNS,
        ],
    ),
    "extract": (
        "Write a row of features for each image, into an HDF5 or .npy file. After an interruption, the same command "
        "resumes.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("inputs", nargs="*", metavar="INPUT", help="images, folders, patterns or lists"),
            Argument("--layers", metavar="A,B", help="default: the layer that the network's head reads"),
            Argument(
                "--output",
                type=Path,
                metavar="OUT.h5",
                help="an HDF5 or .npy file; its unfinished work is kept in the folder OUT.h5.partial",
            ),
            OVERWRITE,
            Argument("--pool", type=str.lower, choices=("average", "max"), help="one value for each channel"),
            Argument(
                "--feature-config",
                type=Path,
                metavar="FILE",
                help="takes the layers, data and output from a file instead",
            ),
            DEVICE,
            DEVICES,
            INFERENCE_PRECISION,
            ENGINE,
            *IMAGE_OPTIONS,
        ],
    ),
    "predict": (
        "Print the likeliest classes of each image, or write its mask.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("inputs", nargs="+", metavar="INPUT", help="images, folders, patterns or lists"),
            Argument("--top", type=count, default=5, metavar="K", help="classes for each image (default: 5)"),
            Argument("--layer", metavar="NAME", help="the scores (default: the last output)"),
            CLASS_NAMES,
            switch("--json", "print a JSON line for each image"),
            Argument("--output", type=Path, metavar="FOLDER", help="for a segmentation (default: predicted_masks)"),
            OVERWRITE,
            DEVICE,
            INFERENCE_PRECISION,
            ENGINE,
            *IMAGE_OPTIONS,
        ],
    ),
    "evaluate": (
        "Print a network's accuracy, or the other metrics of its task, on labeled data.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("data", type=Path, metavar="DATA", help="a folder, a table or a data config"),
            switch("--json", "print one JSON object, with every class, instead of tables"),
            Argument(
                "--task", type=str.lower, metavar="T", help="what an imported model's logits are, such as multilabel"
            ),
            CLASS_NAMES,
            switch("--skip-bad", "leave out images that cannot be read, and list them"),
            DEVICE,
            INFERENCE_PRECISION,
            ENGINE,
            COLUMNS,
            PREPROCESSING,
        ],
    ),
    "sample": (
        "Sample text from a character-level model.",
        [
            Argument("model", type=Path, metavar="MODEL.pbtxt", help="a character-level model"),
            Argument(
                "--weights",
                type=Path,
                metavar="FILE",
                help="a checkpoint, or a folder (default: the model's newest finished run)",
            ),
            RANDOM_WEIGHTS,
            Argument("--prompt", default="", metavar="TEXT", help="the text to continue"),
            Argument(
                "--temperature", type=_temperature, default=1.0, metavar="T", help="0 takes the likeliest (default: 1)"
            ),
            Argument("--length", type=count, default=500, metavar="N", help="characters to add (default: 500)"),
            Argument("--seed", type=_seed, metavar="N", help="repeats a sample (default: a new one each time)"),
            DEVICE,
            Argument("--precision", type=_fixed_precision, choices=PRECISIONS, help="default: float32"),
        ],
    ),
    "layers": ("List a network's layers.", ANY_MODEL),
    "import": (
        "Write any network as a .pbtxt and a checkpoint, ready to fine-tune.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("--output", type=Path, metavar="OUT.pbtxt", help="OUT.h5 gets the weights (default: its name)"),
            Argument(
                "--classes", metavar="N|PHOTOS", help="a new head, for so many classes or those of a folder or list"
            ),
            Argument(
                "--freeze",
                nargs="?",
                const="",
                metavar="LAYER",
                help="keep this layer and all before it as they are (without a name: all but the head)",
            ),
            OVERWRITE,
            COLUMNS,
            PREPROCESSING,
        ],
    ),
    "export": (
        "Write a network as ONNX.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("--output", type=Path, required=True, metavar="OUT.onnx"),
            OVERWRITE,
            Argument("--layers", metavar="A,B", help="the outputs (default: the network's)"),
        ],
    ),
    "report": (
        "Write an HTML page of a run's curves, network, filters and mistakes.",
        [
            Argument("run", type=Path, metavar="RUN", help="a run's folder, or one of its files"),
            Argument("--output", type=Path, metavar="OUT.html", help="default: beside the run's files"),
            OVERWRITE,
            DEVICE,
        ],
    ),
    "profile": (
        "Time each kernel of a network's training step, or of its inference.",
        [
            ANY_MODEL[0],
            *OWN_MODEL[1:],
            switch("--inference", "time the forward pass of extraction, as for any model that is not a .pbtxt"),
            Argument("train", type=Path, nargs="?", metavar="TRAIN", help="a data config or a text (default: random)"),
            Argument("--batch-size", type=count, metavar="N", help="default: the data's, the model's, or 128"),
            switch("--json", "print one JSON object instead of tables"),
            *COMPILER_OPTIONS,
        ],
    ),
    "doctor": (
        "Check the installation and the devices, and say how to fix what is missing.",
        [
            Argument(
                "--device", metavar="D", help="check only this one, which must work (default: CUDAMAT_DEVICE, else all)"
            )
        ],
    ),
}
