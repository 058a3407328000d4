"""`convnet extract`."""

import contextlib
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import rich.progress

from convnet import checkpoint, features, runs, summary
from convnet.commands.common import read_model, warn_of_idle_settings
from convnet.config import schema
from convnet.config.reader import INPUT_PATHS, read_config
from convnet.config.schema import Config
from convnet.data.feed import Feed
from convnet.errors import ConvnetError, concerning
from convnet.initialization import initialize, is_pretrained
from convnet.network import Network
from convnet.notices import warn
from convnet.parameters import ParameterStore
from convnet.precision import precision_on
from cudamat.ops.images import ceil_div
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    console, model = summary.open_console(), read_model(arguments, unused=("train_dataset", "valid_dataset"))
    config = read_config(arguments.feature_config, schema.FeatureExtractorConfig)
    with concerning(arguments.model):
        network = Network(model)
    weights, output = _find_weights(model, arguments), Path(arguments.output or config.output_file)
    _check_output(
        output, [arguments.model, arguments.feature_config, weights, *_input_paths(model), *_input_paths(config)]
    )
    device = get_device(arguments.device)
    with concerning(arguments.feature_config):
        layers = [network.layer(name) for name in dict.fromkeys(feature.layer for feature in config.feature)]
        if not layers:
            raise ConvnetError('it names no layer; add one, as in: feature { layer: "output" }')
        feed = Feed(device, network, config.input, features.inputs_behind(network, layers), once_in_order=True)

    precision = precision_on(device, model)
    store = ParameterStore(device, network.parameters, precision)
    if weights:
        checkpoint.load(weights, store)
    else:
        with concerning(arguments.model):
            initialize(store, model)
        if not all(is_pretrained(parameter) for parameter in network.parameters if parameter.is_of_edge):
            warn(f"{arguments.model} is untrained, so its weights are the initial ones; see --weights.")

    warn_of_idle_settings(config)
    console.print(summary.device_line(device, precision), soft_wrap=True)
    batches = features.write_features(network, store, feed, precision, layers, output)
    if console.is_terminal:
        batches = iter(
            rich.progress.track(batches, "", ceil_div(feed.rows, feed.batch_size), console=console, transient=True)
        )
    with _exiting_on_sigterm():
        rows = sum(batches)
    written = ", ".join(f"{layer.name} ({layer.shape.size})" for layer in layers)
    console.print(
        f"Wrote {rows:,} rows of {written} to {output}{f', from {weights}' if weights else ''}.", soft_wrap=True
    )
    return 0


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """So that the half-written file is removed."""
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _find_weights(model: Config, arguments: Namespace) -> Path | None:
    if not arguments.weights:
        return runs.own_checkpoint(model, arguments.model)
    if not arguments.weights.is_dir():
        return arguments.weights
    if saved := runs.saved_runs(model, arguments.weights):
        return saved.popitem()[1]
    raise ConvnetError(
        f"'{arguments.weights}' has no checkpoint named {model.name}_<timestamp>.h5; train first, or name a file."
    )


def _input_paths(config: Config) -> list[Path]:
    return [Path(value) for _, _, field, value in schema.set_fields(config) if field.name in INPUT_PATHS]


def _check_output(output: Path, inputs: list[Path | None]) -> None:
    if output.is_dir():
        raise ConvnetError(f"the output '{output}' is a folder; name a file.")
    if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise ConvnetError(f"the output {output} is also an input, and would be lost; name another file.")
    if checkpoint.is_checkpoint(output):
        raise ConvnetError(f"the output {output} is a checkpoint, and would be lost; name another file.")
