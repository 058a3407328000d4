"""Implements `convnet extract`."""

from argparse import Namespace

from convnet.cli.common import model_source, ranks_of
from convnet.data.tables.reader import Columns
from convnet.inference import feature_files
from convnet.inference.extraction import Extractor
from convnet.inference.image_inference import ImageInputs
from convnet.support.console import counting_bar
from convnet.support.errors import ConvnetError


def run(arguments: Namespace) -> None:
    source, output = model_source(arguments), arguments.output
    extractor = Extractor(
        source, arguments.device, arguments.pool, arguments.overwrite, ranks_of(arguments), counting_bar
    )
    if arguments.feature_config:
        for_images = arguments.inputs, arguments.layers, arguments.ten_crop, arguments.skip_bad
        if any(for_images) or {"resize", "fit", "interpolation"} & {*(source.preprocessing or ())}:
            raise ConvnetError("--feature-config names the layers and the data; leave out images, and their options.")
        extractor.from_config(arguments.feature_config, output, arguments.batch_size)
    elif not arguments.inputs:
        raise ConvnetError("name the images after the model, or give --feature-config.")
    elif not output:
        raise ConvnetError("name the file to write, as in --output features.h5.")
    elif output.suffix.lower() not in (*feature_files.SUFFIXES, ""):
        raise ConvnetError(f"--output is '{output}'; name a file that ends in .h5 or .npy.")
    else:
        images = ImageInputs(
            arguments.inputs, Columns.of(arguments), arguments.batch_size, arguments.ten_crop, arguments.skip_bad
        )
        extractor.from_images(images, output, arguments.layers)
