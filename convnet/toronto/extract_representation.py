"""`extract_representation` and `extract_representation_cpu`."""

from argparse import Namespace

from convnet.commands import extract
from convnet.commands.arguments import arguments_for
from convnet.support.errors import ConvnetError
from convnet.toronto.text_features import write_text_features

OLDER_FLAGS = ("parameters", "mean", "output", "layer")


def run(arguments: Namespace) -> int:
    given = [flag for flag in OLDER_FLAGS if getattr(arguments, flag, None)]
    if arguments.feature_config:
        if given:
            raise ConvnetError(f"--{given[0]} belongs to the form without --feature-config; leave out one of the two.")
        return extract.run(arguments_for("extract", **vars(arguments) | {"model": str(arguments.model), "mean": None}))
    if arguments.weights or arguments.random_weights:
        raise ConvnetError("without --feature-config, --parameters names the weights; leave out the other option.")
    if missing := [f"--{flag}" for flag in OLDER_FLAGS if flag not in given]:
        raise ConvnetError(f"give --feature-config, or else {', '.join(missing)}{' too' * bool(given)}.")
    write_text_features(arguments)
    return 0
