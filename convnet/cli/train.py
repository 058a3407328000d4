"""Implements `convnet train`."""

import contextlib
from argparse import Namespace
from pathlib import Path

from convnet.cli.common import preprocessing_of, ranks_of
from convnet.formats.pbtxt.network import Network
from convnet.reports.summary import layer_table
from convnet.support.console import open_console
from convnet.training.display import show_progress
from convnet.training.job import Job, train_model
from convnet.training.progress import UpdateBar
from convnet.training.settings import TrainingSettings


def run(arguments: Namespace) -> int:
    result = train_model(_job(arguments), ranks_of(arguments), _display)
    return 0 if result.is_finished else 128 + (result.signal or 0)  # Another rank may have got the signal.


def training_settings(arguments: Namespace) -> TrainingSettings:
    return _job(arguments).settings


def _job(arguments: Namespace) -> Job:
    given = vars(arguments) | {"preprocessing": preprocessing_of(arguments, skipped="bit_depth")}
    return Job.of(Path(arguments.model), arguments.train, arguments.valid, given)


def _display(network: Network, first_step: int, last_step: int) -> contextlib.AbstractContextManager[UpdateBar | None]:
    """Prints the table of layers, and then shows the run's progress."""
    open_console().print(layer_table(network))
    return show_progress(network, first_step, last_step)
