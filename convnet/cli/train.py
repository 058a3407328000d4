"""Implements `convnet train`."""

import contextlib
from argparse import Namespace

from convnet.cli.common import ranks_of
from convnet.compiler.options import Options
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt.network import Network
from convnet.reports.summary import layer_table
from convnet.support.console import open_console
from convnet.training.display import show_progress
from convnet.training.progress import UpdateBar
from convnet.training.run import run_training
from convnet.training.settings import TrainingSettings


def run(arguments: Namespace) -> int:
    result = run_training(training_settings(arguments), ranks_of(arguments), _display)
    return 0 if result.is_finished else 128 + (result.signal or 0)  # Another rank may have got the signal.


def training_settings(arguments: Namespace) -> TrainingSettings:
    return TrainingSettings(
        arguments.model,
        arguments.train,
        arguments.valid,
        device=arguments.device,
        precision=arguments.precision,
        engine=arguments.engine,
        max_iter=arguments.max_iter,
        batch_size=arguments.batch_size,
        resume=arguments.resume,
        allow_changed_data=arguments.allow_changed_data,
        skip_bad=arguments.skip_bad,
        bit_depth=arguments.bit_depth,
        columns=Columns.of(arguments),
        options=Options(fuse=not arguments.no_fuse, deterministic=arguments.deterministic),
    )


def _display(network: Network, first_step: int, last_step: int) -> contextlib.AbstractContextManager[UpdateBar | None]:
    """Prints the table of layers, and then shows the run's progress."""
    open_console().print(layer_table(network))
    return show_progress(network, first_step, last_step)
