"""Implements `convnet export`."""

from argparse import Namespace

from convnet.cli.common import model_source, output_path
from convnet.inference.exporting import export_model


def run(arguments: Namespace) -> None:
    export_model(model_source(arguments), output_path(arguments.output, ".onnx"), arguments.layers, arguments.overwrite)
