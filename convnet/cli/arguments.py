"""Declares the arguments of each subcommand. It imports nothing heavy."""

import contextlib
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from pathlib import Path

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")
FITS = ("crop", "stretch", "letterbox")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest", "corner_bilinear")
MAX_TEMPERATURE = 1_000_000


def _add_own_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.pbtxt", help="the network")
    add_device(parser)
    add_precision(parser)
    add_engine(parser)


def _add_any_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .pbtxt, .onnx or Darknet .cfg file, or hf:timm/NAME")
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a checkpoint, a folder of runs, or Darknet's .weights (default: the model's newest finished run)",
    )
    parser.add_argument("--input-size", type=_size, metavar="H[xW]", help="replaces the height and width of the input")


def _add_model_with_weights(parser: ArgumentParser) -> None:
    _add_any_model(parser)
    add_random_weights(parser)


def add_random_weights(parser: ArgumentParser) -> None:
    parser.add_argument("--random-weights", action="store_true", help="use the weights that training would start from")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda or cuda:N (default: CUDAMAT_DEVICE, else a GPU, else the CPU)"
    )


def _add_devices(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=_devices, metavar="D,D", help="start a process on each: GPUs such as 0,1,2,3, or cpu,cpu"
    )


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision", type=str.lower, choices=PRECISIONS, help="overrides the model's; float16 cannot train"
    )


def add_engine(parser: ArgumentParser) -> None:
    parser.add_argument("--engine", metavar="E", help="what runs convolutions: native, cudnn or auto (default: auto)")


def _add_compiler_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--deterministic", action="store_true", help="pick tiles without timing them, so that runs repeat bit for bit"
    )
    parser.add_argument("--no-fuse", action="store_true", help="run each operation on its own, which is slower")


def add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("--max-iter", type=count, metavar="N", help="batches in all; overrides the model's")
    parser.add_argument("--resume", action="store_true", help="continue the model's newest run, if it has one")
    parser.add_argument("--allow-changed-data", action="store_true", help="resume although the data has changed")
    _add_compiler_options(parser)


def _add_preprocessing(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("preprocessing", "Each overrides the model's own.")
    group.add_argument("--preset", type=str.lower, metavar="NAME", help="a common preprocessing, such as imagenet")
    group.add_argument("--resize", type=count, metavar="N", help="the shorter side before the center crop")
    group.add_argument("--fit", type=str.lower, choices=FITS, help="how an image of another shape is fitted")
    group.add_argument("--interpolation", type=str.lower, choices=INTERPOLATIONS)
    group.add_argument("--mean", type=_numbers, metavar="M,M,M", help="the input is (pixel / 255 - mean) / std")
    group.add_argument("--std", type=_numbers, metavar="S,S,S", help="both are in the order of the channels")
    group.add_argument("--bgr", action="store_true", default=None, help="the channels are blue, green, red")
    _add_bit_depth(group)


def _add_bit_depth(parser: _ActionsContainer) -> None:
    parser.add_argument("--bit-depth", type=count, metavar="N", help="how many bits 16-bit images use, such as 12")


def _add_columns(parser: ArgumentParser, has_labels: bool = True) -> None:
    group = parser.add_argument_group("tables", "Name a column by its header, or by its number from 1.")
    group.add_argument("--image-column", metavar="C", help="the column of image paths or ids (default: detected)")
    if has_labels:
        group.add_argument("--label-column", metavar="C", help="the column of labels (default: detected)")


def add_overwrite(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the output, whatever wrote it")


def _add_image_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size", type=count, metavar="N", help="images at a time; it changes results by rounding alone"
    )
    parser.add_argument("--ten-crop", action="store_true", help="average over five crops and their mirror images")
    parser.add_argument("--skip-bad", action="store_true", help="leave out images that cannot be read, and list them")
    _add_columns(parser, has_labels=False)
    _add_preprocessing(parser)


def _add_init(parser: ArgumentParser) -> None:
    parser.add_argument("images", metavar="PHOTOS", help="a folder of class folders, or a list of `path label`")
    parser.add_argument(
        "valid", nargs="?", metavar="VALID", help="images to validate on, likewise (default: a tenth of each class)"
    )
    parser.add_argument("--output", default=".", metavar="FOLDER", help="where the files go (default: here)")
    parser.add_argument(
        "--input-size", type=_size, metavar="H[xW]", help="default: the images' median shorter side, from 8 to 64"
    )
    add_overwrite(parser)
    _add_bit_depth(parser)
    _add_columns(parser)


def _add_doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="check only this one, which must work (default: CUDAMAT_DEVICE, else all)"
    )


def _add_train(parser: ArgumentParser) -> None:
    _add_own_model(parser)
    data = "a data config, a folder of class folders, a list of `path label`, or a text (default: the model's own)"
    parser.add_argument("train", type=Path, nargs="?", metavar="TRAIN", help=data)
    parser.add_argument("valid", type=Path, nargs="?", metavar="VALID", help="the data to validate on, likewise")
    _add_devices(parser)
    add_run_options(parser)
    parser.add_argument("--batch-size", type=count, metavar="N", help="overrides the training data's")
    parser.add_argument("--skip-bad", action="store_true", help="skip images that cannot be read")
    _add_bit_depth(parser)
    _add_columns(parser)


def _add_profile(parser: ArgumentParser) -> None:
    _add_own_model(parser)
    parser.add_argument(
        "train", type=Path, nargs="?", metavar="TRAIN", help="a data config or a text (default: random)"
    )
    parser.add_argument("--batch-size", type=count, metavar="N", help="default: the data's, the model's, or 128")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    _add_compiler_options(parser)


def _add_extract(parser: ArgumentParser) -> None:
    _add_model_with_weights(parser)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="images, folders, patterns or lists")
    parser.add_argument("--layers", metavar="A,B", help="default: the layer that the network's head reads")
    parser.add_argument("--output", type=Path, metavar="OUT.h5", help="an HDF5 or .npy file")
    add_overwrite(parser)
    parser.add_argument("--pool", type=str.lower, choices=("average", "max"), help="one value for each channel")
    parser.add_argument(
        "--feature-config", type=Path, metavar="FILE", help="takes the layers, data and output from a file instead"
    )
    add_device(parser)
    _add_devices(parser)
    add_precision(parser)
    add_engine(parser)
    _add_image_options(parser)


def _add_predict(parser: ArgumentParser) -> None:
    _add_model_with_weights(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="images, folders, patterns or lists")
    parser.add_argument("--top", type=count, default=5, metavar="K", help="classes for each image (default: 5)")
    parser.add_argument("--layer", metavar="NAME", help="the scores (default: the last output)")
    parser.add_argument(
        "--class-names", type=Path, metavar="FILE", help="a name on each line, or a table of indices and names"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON line for each image")
    add_device(parser)
    add_precision(parser)
    add_engine(parser)
    _add_image_options(parser)


def _add_sample(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.pbtxt", help="a character-level model")
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a checkpoint, or a folder (default: the model's newest finished run)",
    )
    add_random_weights(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument(
        "--temperature", type=_temperature, default=1.0, metavar="T", help="0 takes the likeliest (default: 1)"
    )
    parser.add_argument("--length", type=count, default=500, metavar="N", help="characters to add (default: 500)")
    parser.add_argument("--seed", type=_seed, metavar="N", help="repeats a sample (default: a new one each time)")
    add_device(parser)
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, help="default: float32")


def _add_import(parser: ArgumentParser) -> None:
    _add_model_with_weights(parser)
    parser.add_argument("--output", type=Path, metavar="OUT.pbtxt", help="OUT.h5 gets the weights (default: its name)")
    parser.add_argument(
        "--classes", metavar="N|PHOTOS", help="a new head, for so many classes or those of a folder or list"
    )
    parser.add_argument(
        "--freeze",
        nargs="?",
        const="",
        metavar="LAYER",
        help="keep this layer and all before it as they are (without a name: all but the head)",
    )
    add_overwrite(parser)
    _add_columns(parser)
    _add_preprocessing(parser)


def _add_export(parser: ArgumentParser) -> None:
    _add_model_with_weights(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="OUT.onnx")
    add_overwrite(parser)
    parser.add_argument("--layers", metavar="A,B", help="the outputs (default: the network's)")


def _add_report(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or one of its files")
    parser.add_argument("--output", type=Path, metavar="OUT.html", help="default: beside the run's files")
    add_overwrite(parser)
    add_device(parser)


def arguments_for(command: str, **given: object) -> Namespace:
    """Returns a subcommand's arguments, with the default of each one that is not `given`."""
    parser = ArgumentParser()
    COMMANDS[command][1](parser)
    return Namespace(**vars(parser.parse_args(["MODEL"])) | given)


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


COMMANDS = {
    "init": ("Write a starter network and its data configs, for a folder of images.", _add_init),
    "train": ("Train a network.", _add_train),
    "extract": ("Write a row of features for each image, into an HDF5 or .npy file.", _add_extract),
    "predict": ("Print the likeliest classes of each image.", _add_predict),
    "sample": ("Sample text from a character-level model.", _add_sample),
    "layers": ("List a network's layers.", _add_any_model),
    "import": ("Write any network as a .pbtxt and a checkpoint, ready to fine-tune.", _add_import),
    "export": ("Write a network as ONNX.", _add_export),
    "report": ("Write an HTML page of a run's curves, network, filters and mistakes.", _add_report),
    "profile": ("Time each kernel of a network's training step.", _add_profile),
    "doctor": ("Check the installation and the devices, and say how to fix what is missing.", _add_doctor),
}
