"""Implements Toronto ConvNet's tools: a function for each, which imports only what that tool needs."""

import os
import sys
from argparse import Namespace

from convnet.cli.commands import arguments_for
from convnet.support.errors import ConvnetError
from convnet.support.terminal import say

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
OLDER_FLAGS = ("parameters", "mean", "output", "layer")  # those of extraction without a feature config


def train_convnet(arguments: Namespace) -> int:
    from convnet.cli import train

    return train.run(arguments_for("train", **vars(arguments), valid=arguments.val))


def train_convnet_data_parallel(arguments: Namespace) -> int:
    """Trains with a rank per board or, if there are no ranks, in one process that takes all the boards' batches."""
    from convnet.parallel.ranks import SINGLE_PROCESS
    from convnet.toronto.boards import device_for
    from convnet.toronto.data_parallel import single_process_batch_size

    if arguments.ranks is SINGLE_PROCESS:
        if next((os.environ[name] for name in RANK_VARIABLES if os.environ.get(name)), "0") != "0":
            return 0
        arguments.device = device_for(arguments.boards, arguments.device)
        if len(arguments.boards) > 1:
            arguments.batch_size = single_process_batch_size(arguments.model, arguments.train, len(arguments.boards))
    return train_convnet(arguments)


def extract_representation(arguments: Namespace) -> None:
    from convnet.cli import extract
    from convnet.inference.opening import ModelSource
    from convnet.toronto.text_features import write_text_features

    given = [flag for flag in OLDER_FLAGS if getattr(arguments, flag, None)]
    if arguments.feature_config:
        if given:
            raise ConvnetError(f"--{given[0]} belongs to the form without --feature-config; leave out one of the two.")
        return extract.run(arguments_for("extract", **vars(arguments) | {"model": str(arguments.model), "mean": None}))
    if arguments.weights or arguments.random_weights:
        raise ConvnetError("without --feature-config, --parameters names the weights; leave out the other option.")
    if missing := [f"--{flag}" for flag in OLDER_FLAGS if flag not in given]:
        raise ConvnetError(f"give --feature-config, or else {', '.join(missing)}{' too' * bool(given)}.")
    source = ModelSource(str(arguments.model), arguments.parameters, precision=arguments.precision)
    write_text_features(
        source, arguments.layer, sys.stdin, arguments.mean, arguments.output, arguments.overwrite, arguments.device
    )


def compute_mean(arguments: Namespace) -> None:
    from convnet.support.console import counting_bar
    from convnet.toronto.compute_mean import write_means

    write_means(arguments.data, arguments.layer, arguments.output, arguments.overwrite, arguments.device, counting_bar)


def image2hdf5(arguments: Namespace) -> None:
    from convnet.data.tables.reader import Columns
    from convnet.support.console import counting_bar
    from convnet.toronto.image2hdf5 import pack_images

    sizes = arguments.resize, arguments.crop, arguments.bit_depth or 0
    pack_images(arguments.input, arguments.output, *sizes, Columns.of(arguments), arguments.overwrite, counting_bar)


def video2hdf5(arguments: Namespace) -> None:
    from convnet.toronto.video2hdf5 import pack_videos

    pack_videos(arguments.input, arguments.output, arguments.width, arguments.height, arguments.overwrite)


def run_grad_check(arguments: Namespace) -> int:
    from convnet.toronto.run_grad_check import check_gradients

    failed = check_gradients(
        arguments.model, arguments.output, arguments.batch_size, arguments.overwrite, arguments.device
    )
    return 1 if failed else 0


def test_data_handler(arguments: Namespace) -> None:
    from convnet.toronto.show_samples import draw_samples

    draw_samples(arguments.data, arguments.layer, arguments.output, arguments.overwrite, arguments.device)


def pbtxt2dot(arguments: Namespace) -> None:
    from convnet.toronto.pbtxt2dot import write_dot

    write_dot(arguments.model, arguments.output, arguments.overwrite)


def show_plots(arguments: Namespace) -> None:
    from convnet.toronto.show_plots import write_plots

    write_plots(arguments.directory, arguments.output, arguments.overwrite)


def show_results(arguments: Namespace) -> None:
    from convnet.toronto.show_results import top_classes

    for number, classes in enumerate(top_classes(arguments.scores, arguments.class_names)):
        say(f"row {number}", *(f"  {score:9.5f}  {name}" for name, score in classes))


def run_convnet(arguments: Namespace) -> None:
    from convnet.toronto.run_convnet import run_demo

    shapes, output = run_demo(arguments.model, arguments.parameters, arguments.means, arguments.device)
    say(*(f"{name} {shape}" for name, shape in shapes.items()), *str(output).splitlines())
