"""Implements `convnet evaluate`."""

from argparse import Namespace

from convnet.cli.common import model_source
from convnet.data.tables.reader import Columns
from convnet.inference.evaluation.evaluate import evaluate_data
from convnet.support.terminal import say


def run(arguments: Namespace) -> None:
    source = model_source(arguments)
    opened = source.open_on(arguments.device)
    if not arguments.class_names:
        source.name_classes(opened.network.last_output)
    metrics = evaluate_data(
        opened,
        arguments.data,
        arguments.device,
        task=arguments.task,
        class_names=arguments.class_names,
        columns=Columns.of(arguments),
        skip_bad=arguments.skip_bad,
    )
    say(*(metrics.to_json() if arguments.json else str(metrics)).split("\n"))
