"""`train_convnet` and `train_convnet_cpu`."""

from argparse import Namespace

from convnet.commands import train
from convnet.commands.arguments import arguments_for


def run(arguments: Namespace) -> int:
    return train.run(arguments_for("train", **vars(arguments), valid=arguments.val))
