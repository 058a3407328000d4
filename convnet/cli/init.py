"""Implements `convnet init`."""

import os
from argparse import Namespace
from pathlib import Path

from convnet.data.tables.reader import Columns
from convnet.support.terminal import say, shell_command
from convnet.training.starter.project import CONFIGS, write_project


def run(arguments: Namespace) -> None:
    folder, columns = Path(os.path.expanduser(arguments.output)), Columns.of(arguments)
    project = write_project(
        folder,
        arguments.images,
        arguments.valid,
        arguments.input_size,
        arguments.bit_depth,
        columns,
        arguments.overwrite,
    )
    flags = ["--skip-bad"] * project.has_unreadable
    images = [project.images, *["--image-column", columns.image] * bool(columns.image)]
    commands = [
        ["convnet", "train", *CONFIGS, *flags],
        ["convnet", "extract", CONFIGS[0], *images, "--output", "features.h5", *flags],
    ]
    say(f"Wrote {', '.join(map(str, project.files))}. To train, and then to extract features:")
    for command in [["cd", str(folder)]] * (not folder.samefile(".")) + commands:
        say(f"  {shell_command(command)}")
