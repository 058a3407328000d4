"""The `convnet` command. It imports a subcommand only to run it, so that --help is instant."""

import argparse
import importlib
import keyword
import os
import sys
from collections.abc import Sequence

from convnet.commands.arguments import COMMANDS, PRECISIONS
from convnet.errors import ConvnetError
from cudamat.runtime.errors import CUDAMatException

__all__ = ["PRECISIONS", "main", "script"]


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in COMMANDS:  # a subparser cannot take options among its positional arguments
        return script(argv[0], argv[1:], f"convnet {argv[0]}")
    parser = argparse.ArgumentParser(prog="convnet", description="Trains convnets, and extracts their features.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, (purpose, add_arguments) in COMMANDS.items():
        add_arguments(subcommands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    return _run(arguments.command, arguments)


def script(command: str, argv: Sequence[str] | None = None, name: str | None = None) -> int:
    """One subcommand as a program of its own."""
    purpose, add_arguments = COMMANDS[command]
    parser = argparse.ArgumentParser(name, description=purpose, allow_abbrev=False)
    add_arguments(parser)
    return _run(command, parser.parse_intermixed_args(argv))


def _run(command: str, arguments: argparse.Namespace) -> int:
    try:
        module = f"{command}_" if keyword.iskeyword(command) else command
        return importlib.import_module(f"convnet.commands.{module}").run(arguments)
    except MemoryError as error:
        problem = f"{str(error) or 'Out of memory.'} Lower batch_size or --batch-size, or make the model smaller."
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
