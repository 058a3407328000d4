"""Runs `convnet` and Toronto ConvNet's tools. It imports a subcommand only to run it, so that --help is instant."""

import argparse
import contextlib
import functools
import importlib
import io
import keyword
import os
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

from convnet.cli.arguments import add_arguments
from convnet.cli.commands import COMMANDS
from convnet.cli.toronto_arguments import TOOLS
from convnet.support.exceptions import ConvnetError
from convnet.support.stopping import exiting_on_signals
from convnet.support.terminal import escape, say

if TYPE_CHECKING:
    from convnet.parallel.ranks import Ranks


class _Parser(argparse.ArgumentParser):
    """Escapes its errors, which repeat the arguments."""

    def error(self, message: str) -> NoReturn:
        super().error(escape(message))


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command = argv[0].replace("-", "_").removesuffix(".py") if argv else ""
    if command in COMMANDS or command in TOOLS:  # A subparser cannot take options among positional arguments.
        return script(command, argv[1:], f"convnet {command}")
    from convnet.support.version import installed_version

    parser = _Parser(
        prog="convnet",
        description="Trains convnets, and extracts their features.",
        epilog=f"The tools of Toronto ConvNet are subcommands too: {', '.join(TOOLS)}.",
    )
    parser.add_argument("--version", action="version", version=f"convnet {installed_version()}")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, (description, declared) in COMMANDS.items():
        purpose = description.partition(". ")[0].removesuffix(".") + "."
        add_arguments(subcommands.add_parser(name, help=purpose, allow_abbrev=False), declared)
    arguments = parser.parse_args(argv)
    return _run(arguments.command, arguments, argv[1:])


def script(command: str, argv: Sequence[str] | None = None, name: str | None = None) -> int:
    """Runs one subcommand as a program of its own, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if command == "run_convnet" and not _asks_for_the_demo(argv):
        command = "train"
    return _run(command, parser_for(command, name).parse_intermixed_args(argv), argv)


def parser_for(command: str, name: str | None = None) -> argparse.ArgumentParser:
    """Returns the parser of a subcommand or a tool, which calls itself `name`."""
    purpose, declared = (COMMANDS | TOOLS)[command]
    # "resolve" lets video2hdf5 take -h for its height.
    parser = _Parser(name, description=purpose, allow_abbrev=False, conflict_handler="resolve")
    add_arguments(parser, declared)
    return parser


# The entry points that pyproject.toml names.
tools = SimpleNamespace(**{name: functools.partial(script, name) for name in TOOLS})


def _asks_for_the_demo(argv: Sequence[str]) -> bool:
    """Returns whether a checkpoint follows the model, where training has its data."""
    if len(argv) < 2 or argv[0].startswith("-"):
        return False
    if argv[1].lower().endswith((".h5", ".hdf5", ".hdf", ".h5polyak")):
        return True
    with contextlib.suppress(OSError), open(argv[1] if os.path.isfile(argv[1]) else os.devnull, "rb") as file:
        return file.read(4) == b"\x89HDF"
    return False


def _call(command: str, arguments: argparse.Namespace) -> int:
    if command in TOOLS:
        run = getattr(importlib.import_module("convnet.cli.toronto_tools"), command.removesuffix("_cpu"))
    else:
        run = importlib.import_module(f"convnet.cli.{command}{'_' * keyword.iskeyword(command)}").run
    return run(arguments) or 0


def _run(command: str, arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    from convnet.cli.output import printing_logs

    def run_on(device: str | None, ranks: "Ranks") -> int:
        from cudamat.runtime.devices import open_in_background

        open_in_background(device)  # This overlaps the command's imports.
        arguments.device, arguments.ranks = device, ranks
        return _call(command, arguments)

    def launch() -> int:
        if "board" in arguments or "boards" in arguments:
            _choose_boards(arguments)
        if "devices" not in arguments:
            with exiting_on_signals():
                return _call(command, arguments)
        from convnet.parallel import job

        # Toronto ConvNet's tool can do the work of all its boards in one process.
        request = job.JobRequest(arguments.device, arguments.devices, needs_mpi="boards" not in arguments)
        return job.run(run_on, request, reporting_errors, [command, *argv])

    def reporting_errors(run: Callable[[], int]) -> int:
        try:
            return _run_reporting_errors(run, _user_errors(command))
        except KeyboardInterrupt:
            return 130
        except ImportError as error:
            say(f"error: the installation is broken ({error}); `convnet doctor` says how to fix it.", file=sys.stderr)
            return 1

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that the locale lacks.
    with printing_logs():
        return reporting_errors(launch)


def _choose_boards(arguments: argparse.Namespace) -> None:
    """Turns a tool's `board` into its `device`, or its `boards` into the `devices` of its ranks."""
    from convnet.toronto import boards

    if "boards" in arguments:
        arguments.devices = boards.rank_devices_for(arguments.boards, arguments.device)
    else:
        arguments.device = boards.single_device_for(arguments.board, arguments.device)


def _user_errors(command: str) -> tuple[type[Exception], ...]:
    if command == "doctor":  # It must start even where cudamat cannot be imported.
        return (ConvnetError,)
    from cudamat.runtime.errors import CUDAMatException

    return ConvnetError, CUDAMatException


def _run_reporting_errors(run: Callable[[], int], user_errors: tuple[type[Exception], ...]) -> int:
    log: list[str] = []
    try:
        status = run()
        if sys.stdout:
            sys.stdout.flush()  # A full disk must be reported here, and not as Python exits.
        return status
    except MemoryError as error:
        problem = f"{str(error) or 'Out of memory.'} Lower batch_size or --batch-size, or make the model smaller."
    except ConvnetError as error:
        problem = str(error)
    except user_errors as error:
        problem, *log = str(error).split("\n")  # A compiler's log follows its error.
    except BrokenPipeError:
        problem = ""
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    _flush_or_discard_output()
    if problem:
        say(f"error: {problem}", *log, file=sys.stderr)
    return 1


def _flush_or_discard_output() -> None:
    """Empties the buffer of a standard output that has failed, or Python would complain again as it exits."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
