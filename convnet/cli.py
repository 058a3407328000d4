"""The `convnet` command. It imports a subcommand only to run it, so that --help is instant."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from convnet.errors import ConvnetError
from cudamat.runtime.errors import CUDAMatException

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="convnet", description="Trains convnets, and extracts their features.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, (purpose, add_arguments) in COMMANDS.items():
        add_arguments(subcommands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    return _run(arguments.command, arguments)


def script(command: str) -> int:
    """One subcommand as a program of its own."""
    purpose, add_arguments = COMMANDS[command]
    parser = argparse.ArgumentParser(description=purpose, allow_abbrev=False)
    add_arguments(parser)
    return _run(command, parser.parse_intermixed_args())


def _run(command: str, arguments: argparse.Namespace) -> int:
    try:
        return importlib.import_module(f"convnet.commands.{command}").run(arguments)
    except MemoryError as error:
        problem = f"{str(error) or 'Out of memory.'} Lower batch_size, or make the model smaller."
    except (ConvnetError, CUDAMatException) as error:
        problem = str(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 1
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    print(f"error: {problem}", file=sys.stderr)
    return 1


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.pbtxt", help="the network")
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda or cuda:N (default: CUDAMAT_DEVICE, else a GPU, else the CPU)"
    )
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, help="overrides the model's")


def _add_compiler_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--deterministic", action="store_true", help="pick tiles without timing them, so that runs repeat bit for bit"
    )
    parser.add_argument("--no-fuse", action="store_true", help="run each operation on its own, which is slower")


def _add_train(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    parser.add_argument(
        "train", type=Path, nargs="?", metavar="TRAIN.pbtxt", help="the data (default: the model's own)"
    )
    parser.add_argument("valid", type=Path, nargs="?", metavar="VALID.pbtxt", help="the data to validate on")
    parser.add_argument("--max-iter", type=_count, metavar="N", help="batches in all; overrides the model's")
    parser.add_argument("--resume", action="store_true", help="go on from the model's newest checkpoint, if it has one")
    _add_compiler_options(parser)


def _add_profile(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    parser.add_argument("train", type=Path, nargs="?", metavar="TRAIN.pbtxt", help="the data (default: random)")
    parser.add_argument("--batch-size", type=_count, metavar="N", help="default: the data's, the model's, or 128")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    _add_compiler_options(parser)


def _add_extract(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    parser.add_argument(
        "--feature-config", type=Path, required=True, metavar="FILE", help="the layers, data and output"
    )
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="a checkpoint, or a folder to take the newest from"
    )
    parser.add_argument("--output", type=Path, metavar="OUT.h5", help="overrides the feature config's output_file")


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to {2**31 - 1}")
    return int(text)


COMMANDS = {
    "train": ("Train a network.", _add_train),
    "extract": ("Write the activations of a network's layers into an HDF5 file.", _add_extract),
    "profile": ("Time each kernel of a network's training step.", _add_profile),
}
