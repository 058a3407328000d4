"""`convnet extract`."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from convnet.commands.common import model_files, open_any_model, preprocessing_of, warn_of_idle_settings
from convnet.commands.on_photos import results_for
from convnet.data.dataset import Dataset
from convnet.data.images.config import photo_streams
from convnet.data.images.listing import find_photos
from convnet.data.tables.reader import Columns
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import find_head
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.precision import precision_on
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.pbtxt.schema import Config
from convnet.inference import feature_files
from convnet.inference.averaging import Averager, check_averages
from convnet.inference.dataset_passes import DatasetPasses
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.runner import Request, mean_of_views
from convnet.parallel.ranks import ranks_of
from convnet.reports import summary
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.support.seeds import key_for
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    _check_form(arguments)
    console = summary.open_console()
    (_from_config if arguments.feature_config else _from_photos)(arguments, console)
    return 0


def _check_form(arguments: Namespace) -> None:
    if arguments.feature_config:
        for_photos = arguments.inputs, arguments.layers, arguments.ten_crop, arguments.skip_bad
        if any(for_photos) or preprocessing_of(arguments).keys() & {"resize", "fit", "interpolation"}:
            raise ConvnetError("--feature-config names the layers and the data; leave out photos, and their options.")
    elif not arguments.inputs:
        raise ConvnetError("name the photos after the model, or give --feature-config.")
    elif not arguments.output:
        raise ConvnetError("name the file to write, as in --output features.h5.")
    elif arguments.output.suffix.lower() not in (*feature_files.SUFFIXES, ""):
        raise ConvnetError(f"--output is '{arguments.output}'; name a file that ends in .h5 or .npy.")


def _from_photos(arguments: Namespace, console: Console) -> None:
    paths = find_photos(arguments.inputs, Columns.of(arguments))
    opened = open_any_model(arguments, soon_runs=True)
    layers = opened.network.layers_named(arguments.layers) if arguments.layers else _before_the_head(opened)
    widths, output = _widths(layers, arguments.pool), arguments.output.expanduser()
    inputs = [*model_files(arguments, opened), *arguments.inputs, *paths]
    files = feature_files.FeatureOutput(output, list(layers), paths, arguments.overwrite, inputs)
    request = Request(tuple(layers.values()), arguments.pool, arguments.ten_crop)
    ranks = ranks_of(arguments)
    if ranks.count > 1:  # hashing millions of paths takes a while
        ranks.insist_on(key_for(0, *paths), "the photos")
    ranks.insist_on(
        (widths, arguments.batch_size, request[1:], opened.weights.origin), "the weights, layers or options"
    )
    if not ranks.is_first:
        with results_for(arguments, opened, request, paths) as batches:
            return _run_through(batches)
    kept: list[str] = []
    skipped: list[tuple[str, str]] = []
    with (
        files.writing(_shapes(len(paths), widths), arguments.skip_bad) as file,
        results_for(arguments, opened, request, paths) as batches,
        summary.counting(console, len(paths)) as advance,
    ):
        for batch, arrays in batches:
            if not kept and not skipped:
                console.print(_device_line(arguments, opened), soft_wrap=True)
            if arrays:
                file.append([mean_of_views(array, request) for array in arrays])
            kept += batch.paths
            skipped += batch.skipped
            advance(len(batch.paths) + len(batch.skipped))
        file.name_rows(kept, skipped)
    _report(console, _shapes(len(kept), widths), output, opened)
    if skipped:
        console.print(f"Skipped {len(skipped):,} of the photos; the output lists them.")


def _from_config(arguments: Namespace, console: Console) -> None:
    opened = open_any_model(arguments, soon_runs=True)
    network, config = opened.network, read_config(arguments.feature_config, schema.FeatureExtractorConfig)
    if arguments.batch_size:
        config.input.batch_size = arguments.batch_size
    with concerning(arguments.feature_config):
        features = _features(config)
        layers = {name: network.layer(name) for name in features}
    widths, output = _widths(layers, arguments.pool), Path(arguments.output or config.output_file).expanduser()
    inputs = [*model_files(arguments, opened), arguments.feature_config, *input_paths(config)]
    files = feature_files.FeatureOutput(output, list(layers), None, arguments.overwrite, inputs)
    device, wanted, ranks = get_device(arguments.device), list(layers.values()), ranks_of(arguments)
    ranks.insist_on((str(config), widths, opened.weights.origin), "the weights or the feature config")
    with concerning(arguments.feature_config):
        for stream in photo_streams(config.input):
            if (layer := network.layer(stream.layer_name)).is_input:
                require_scale(opened, layer)
        dataset = Dataset(network, config.input, network.inputs_behind(wanted), ranks=ranks)
        passes = DatasetPasses(device, dataset, opened.weights, wanted, arguments.pool)
    with passes:
        files.guard.add_inputs(dataset.decoded_paths())
        with concerning(arguments.feature_config):
            averagers = {name: Averager(feature, passes, config.input.drop_last) for name, feature in features.items()}
        if not ranks.is_first:
            return _run_through(passes)
        warn_of_idle_settings(config)
        console.print(_device_line(arguments, opened), soft_wrap=True)
        shapes = {name: (averager.rows, widths[name]) for name, averager in averagers.items()}
        with files.writing(shapes) as file, summary.counting(console, passes.rows) as advance:
            for arrays in passes:
                file.append([averager.add(array) for averager, array in zip(averagers.values(), arrays, strict=True)])
                advance(len(arrays[0]))
    _report(console, shapes, output, opened)
    for name, averager in averagers.items():
        if averager.is_ragged:
            warn(f"the data does not fill the last averages of '{name}', so those rows are means of fewer samples.")


def _run_through(work: Iterable[object]) -> None:
    """A rank's share, whose results go to the first."""
    for _ in work:
        pass


def _features(config: Config) -> dict[str, Config]:
    """By their layers' names."""
    if not config.feature:
        raise ConvnetError('it names no layer; add one, as in: feature { layer: "output" }')
    features: dict[str, Config] = {}
    for feature in config.feature:
        check_averages(feature)
        features.setdefault(feature.layer, feature)
        first = features[feature.layer]
        if (first.average_batches, first.average_online) != (feature.average_batches, feature.average_online):
            raise ConvnetError(f"it averages '{feature.layer}' in two ways, which would share a name; remove one.")
    return features


def _before_the_head(opened: Imported) -> dict[str, Layer]:
    """Without a head, the output."""
    network, head = opened.network, find_head(opened.network)
    layer = network.layers[head.edges[0].config.source] if head else network.last_output
    return {layer.name: layer}


def _widths(layers: dict[str, Layer], pool: str | None) -> dict[str, int]:
    return {name: layer.shape.channels if pool else layer.shape.size for name, layer in layers.items()}


def _shapes(rows: int, widths: dict[str, int]) -> dict[str, tuple[int, int]]:
    return {name: (rows, width) for name, width in widths.items()}


def _device_line(arguments: Namespace, opened: Imported) -> str:
    device = get_device(arguments.device)
    return summary.device_line(device, precision_on(device, opened.network.model), faster="float16")


def _report(console: Console, shapes: dict[str, tuple[int, int]], output: Path, opened: Imported) -> None:
    by_rows: dict[int, list[str]] = {}
    for name, (rows, width) in shapes.items():
        by_rows.setdefault(rows, []).append(f"{name} ({width})")
    written = " and ".join(f"{rows:,} rows of {', '.join(names)}" for rows, names in by_rows.items())
    paths = ", ".join(map(str, feature_files.files_for(output, list(shapes), False)))
    origin = f", from {opened.weights.origin}" if opened.weights.origin else ""
    console.print(f"Wrote {written} to {paths}{origin}.", soft_wrap=True)
