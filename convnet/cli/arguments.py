"""Declares the arguments that several commands share. It imports nothing heavy.

Their help is also docs/reference/commands.md, so run scripts/build_reference.py after a change.
"""

import contextlib
import re
from argparse import ArgumentTypeError, _ActionsContainer
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


Commands = dict[str, tuple[str, Sequence[Argument | Group]]]  # each command's description and arguments


def add_arguments(parser: _ActionsContainer, arguments: Sequence[Argument | Group]) -> None:
    for argument in arguments:
        argument.add_to(parser)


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


def seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20):
        raise ArgumentTypeError(f"'{text}' is not a whole number from 0, of up to 20 digits")
    return int(text)


def temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= MAX_TEMPERATURE:
            return float(text)
    raise ArgumentTypeError(f"'{text}' is not a number from 0 to {MAX_TEMPERATURE}, such as 0.8")


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().replace(",", "x").partition("x")
    return count(height), count(width or height)


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"'{text}' is not a list of numbers, such as 0.5,0.5,0.5") from None


def _class_weights(text: str) -> str | list[float]:
    return text.lower() if text.lower() == "balanced" else _numbers(text)


def fixed_precision(text: str) -> str:
    if text.lower() == "auto":
        raise ArgumentTypeError("auto is for extract and predict; here, name a precision such as bfloat16 or float32")
    return text.lower()


DEVICE = Argument(
    "--device",
    metavar="D",
    help="Runs on `cpu`, `cuda` or `cuda:N`. The default is `CUDAMAT_DEVICE`, else the first GPU, else the CPU.",
)
DEVICES = Argument(
    "--devices",
    type=_devices,
    metavar="D,D",
    help="Starts a process on each device, as in `0,1,2,3` for four GPUs or `cpu,cpu`. See docs/guides/parallel.md.",
)
PRECISION = Argument("--precision", type=fixed_precision, choices=PRECISIONS, help="Overrides the model's `precision`.")
INFERENCE_PRECISION = Argument(
    "--precision",
    type=str.lower,
    choices=("auto", *PRECISIONS),
    help="Sets the GPU's precision. `auto` uses float16 if that passes a check against float32. The default is a "
    ".pbtxt's own precision, and `auto` for any other model. See docs/guides/precision.md.",
)
ENGINE = Argument(
    "--engine",
    metavar="E",
    help="Runs convolutions with `native` kernels, with `cudnn`, or with `auto`, the default. See "
    "docs/guides/engines.md.",
)
OVERWRITE = switch(
    "--overwrite",
    "Replaces an output that another program wrote, or that was edited since this command wrote it. An input of the "
    "command is never replaced.",
)
RANDOM_WEIGHTS = switch("--random-weights", "Uses the weights that training would start from.")
BIT_DEPTH = Argument(
    "--bit-depth", type=count, metavar="N", help="States how many bits 16-bit image files use, such as 12."
)
CLASS_NAMES = Argument(
    "--class-names",
    type=Path,
    metavar="FILE",
    help="Names the model's classes, in place of its own names. The file has a name on each line, or an index and a "
    "name in any order, as in `1,dog`, `dog 1` or `1: dog`. Indices count from 0, or from 1 if they end at the number "
    "of classes. Every class needs a name.",
)
SKIP_BAD = switch(
    "--skip-bad", "Names each image that cannot be read, and leaves it out. Otherwise such an image stops the command."
)
MODEL = Argument(
    "model",
    metavar="MODEL",
    help="The network: `hf:OWNER/NAME`, `hf:FOLDER`, an .onnx, .pbtxt or Darknet .cfg file, or a run's folder.",
)
ANY_MODEL = [
    MODEL,
    Argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="Takes the weights from a checkpoint, a folder of runs, or Darknet's .weights file. The default is a "
        ".pbtxt's newest finished run, or the .weights file beside a .cfg.",
    ),
    Argument(
        "--input-size",
        type=size,
        metavar="H[xW]",
        help="Replaces the input's height and width, if the weights allow that. A .pbtxt that crops, gathers or "
        "reshapes pixels by position is refused.",
    ),
]
COMPILER_OPTIONS = [
    switch(
        "--deterministic",
        "Picks the GPU's tiles without timing them, so that runs on one GPU model repeat bit for bit.",
    ),
    switch("--no-fuse", "Runs each op as a kernel of its own. This is slower, and changes results by rounding alone."),
]
RUN_OPTIONS = [
    Argument(
        "--max-iter",
        type=count,
        metavar="N",
        help="Sets the total number of steps, counted across resumes, in place of `max_iter` and `max_epochs`.",
    ),
    switch("--resume", "Continues the model's newest run, or starts from scratch if there is none."),
    switch("--allow-changed-data", "Resumes although the training or validation data is not the run's."),
    *COMPILER_OPTIONS,
]
PREPROCESSING = Group(
    "preprocessing",
    "Each overrides the model's own setting. See docs/guides/preprocessing.md.",
    Argument(
        "--preset",
        type=str.lower,
        metavar="NAME",
        help="Applies a common preprocessing. `imagenet` has torchvision's mean (0.485, 0.456, 0.406) and std (0.229, "
        "0.224, 0.225). `inception` gives values from -1 to 1. `caffe` gives blue, green and red bytes, less 103.939, "
        "116.779 and 123.68. These three resize to the input's side / 0.875, such as 256 for 224. `unit` gives values "
        "from 0 to 1, and `bytes` from 0 to 255; these two leave the resizing as it is.",
    ),
    Argument("--resize", type=count, metavar="N", help="Scales the shorter side to N pixels before the center crop."),
    Argument("--fit", type=str.lower, choices=FITS, help="Chooses how an image of another shape fits the input."),
    Argument("--interpolation", type=str.lower, choices=INTERPOLATIONS, help="Chooses the filter for resizing."),
    Argument(
        "--mean",
        type=_numbers,
        metavar="M,M,M",
        help="Sets the mean in `(pixel / 255 - mean) / std`, with one value, or one for each channel in their order.",
    ),
    Argument("--std", type=_numbers, metavar="S,S,S", help="Sets the standard deviation in that formula."),
    Argument("--bgr", action="store_true", default=None, help="Orders the channels blue, green, red."),
    BIT_DEPTH,
)
RECIPE = Group(
    "recipe",
    "Each overrides the model's own setting, or the default recipe. See docs/guides/fine-tuning.md.",
    Argument("--epochs", type=float, metavar="N", help="Sets the number of passes over the training data."),
    Argument("--lr", type=float, metavar="R", help="Sets the peak learning rate of every layer that learns."),
    Argument("--weight-decay", type=float, metavar="D", help="Sets the weight decay, except where the model has 0."),
    Argument(
        "--layer-decay",
        type=float,
        metavar="F",
        help="Lowers the learning rates toward the input, by this factor for each twelfth of the network's depth.",
    ),
    Argument(
        "--freeze",
        nargs="?",
        const=True,
        metavar="LAYER",
        help="Freezes this layer and all that it depends on or, without a name, everything but the head.",
    ),
    Argument(
        "--hold-out",
        type=float,
        metavar="F",
        help="Validates on this fraction of TRAIN, if there is no VALID. The default recipe holds out 0.1. With 0, "
        "all the data trains, and the last weights are the result.",
    ),
    Argument("--early-stopping", type=int, metavar="N", help="Stops after N validations without a better one."),
    Argument(
        "--ema-decay",
        type=float,
        metavar="F",
        help="Validates and keeps a moving average of the weights, with a decay such as 0.999.",
    ),
    Argument("--accumulate-steps", type=count, metavar="N", help="Averages the gradients of N batches for an update."),
    Argument(
        "--class-weights",
        type=_class_weights,
        metavar="W,W",
        help="Weights the loss of each class or tag. `balanced` makes every class, or both sides of every tag, count "
        "equally.",
    ),
    Argument(
        "--label-smoothing", type=float, metavar="F", help="Spreads this fraction of each target over all classes."
    ),
    Argument("--flip", action="store_true", default=None, help="Mirrors half the training images."),
    Argument(
        "--min-crop-area",
        type=float,
        metavar="F",
        help="Sets the smallest fraction of an image that a random crop covers. 1 turns cropping off.",
    ),
    Argument(
        "--color-jitter",
        type=float,
        metavar="F",
        help="Scales brightness, contrast and saturation by random factors within F of 1, such as 0.4.",
    ),
    Argument("--trivial-augment", action="store_true", default=None, help="Applies TrivialAugment to each image."),
    Argument(
        "--random-erasing",
        type=float,
        metavar="P",
        help="Replaces a random box by noise in this fraction of the images, such as 0.25.",
    ),
    Argument("--mixup", type=float, metavar="ALPHA", help="Blends pairs of samples, with an alpha such as 0.2."),
    Argument("--cutmix", type=float, metavar="ALPHA", help="Pastes boxes between images, with an alpha such as 1."),
    Argument("--mix-probability", type=float, metavar="P", help="Applies mixup or CutMix to this fraction of steps."),
    Argument(
        "--seed",
        type=seed,
        metavar="N",
        help="Seeds the new weights, the held-out part, the order of the data and the augmentation.",
    ),
)
TABLES = "table", "Name a column by its header, or by its number from 1. See docs/guides/tables.md."
IMAGE_COLUMN = Argument(
    "--image-column",
    metavar="C",
    help="Names the column of image paths or ids. By default it is the one whose cells name files. Among several, it "
    "is one headed `image`, `path`, `file` or similar, or else the first.",
)
COLUMNS = Group(
    *TABLES,
    IMAGE_COLUMN,
    Argument(
        "--label-column",
        metavar="C",
        help="Names the column of labels, or several columns of tags or values, as in `x,y`. By default it is the one "
        "headed `label`; else `class`, `target`, `category` or similar; else the only other column whose values "
        "repeat. An index, and columns such as `width`, `fold` and `split`, are ignored.",
    ),
)
IMAGE_OPTIONS: list[Argument | Group] = [
    Argument(
        "--batch-size",
        type=count,
        metavar="N",
        help="Runs N images at a time, which changes results by rounding alone. The default is up to 256 on a GPU, "
        "and 8 on the CPU.",
    ),
    switch(
        "--ten-crop",
        "Averages over the four corners, the center, and their mirror images. The crops differ only if images are "
        "resized to more than the input.",
    ),
    SKIP_BAD,
    Group(*TABLES, IMAGE_COLUMN),
    PREPROCESSING,
]
