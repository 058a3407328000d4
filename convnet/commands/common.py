"""What the subcommands share."""

from argparse import Namespace
from collections.abc import Iterable

from convnet.config import schema
from convnet.config.idle import idle_settings
from convnet.config.reader import read_config
from convnet.config.schema import Config
from convnet.notices import warn


def read_model(arguments: Namespace, unused: Iterable[str]) -> Config:
    model = read_config(arguments.model, schema.Model, unused)
    if arguments.precision:
        model.precision = schema.Model.Precision.Value(arguments.precision.upper())
    return model


def warn_of_idle_settings(config: Config) -> None:
    for sentence in idle_settings(config):
        warn(sentence)
