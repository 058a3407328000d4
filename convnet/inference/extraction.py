"""Writes layers' activations into feature files. `Extractor` is what `convnet extract` calls."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from convnet.compiler.describing import describe_device
from convnet.data.dataset import Dataset
from convnet.data.images.config import image_streams
from convnet.data.images.listing import find_images
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import find_head
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import stated_precision
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.inference.averaging import Averager, check_averages
from convnet.inference.dataset_passes import DatasetPasses
from convnet.inference.extraction_jobs import DatasetJob, ImageJob
from convnet.inference.feature_files import FeatureOutput, layer_files
from convnet.inference.feature_record import Recorder
from convnet.inference.file_stamps import FileStamps
from convnet.inference.image_inference import ImageInputs, check_takes_images, image_results, no_readable_image
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.journal import Progress
from convnet.inference.opening import ModelSource
from convnet.inference.runner import Request, Runner, mean_of_views
from convnet.inference.saved_rows import START, SavedRows
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import log_progress, warn
from convnet.support.progress_bar import ProgressBar, no_bar
from convnet.support.seeds import key_for
from cudamat.runtime.devices import get_device

Shapes = dict[str, tuple[int, int]]  # the rows and the width of each layer's features


@dataclass(frozen=True)
class Extractor:
    """Extracts a model's features. `pool` is "average" or "max", and leaves one value per channel.

    Rows are saved as they arrive, and an extraction continues from those that an interrupted one left.
    """

    source: ModelSource
    device: str | None = None
    pool: str | None = None
    overwrite: bool = False
    ranks: Ranks = SINGLE_PROCESS
    bar: ProgressBar = no_bar

    def from_images(self, images: ImageInputs, output: Path, layer_names: str | None = None) -> None:
        """Writes a row per image for each of the comma-separated layers, or else for the layer that the head reads."""
        paths, output, ranks = find_images(images.names, images.columns), output.expanduser(), self.ranks
        with FileStamps(paths if ranks.is_first else []) as stamps:  # The files are examined while the model opens.
            opened = self.source.open_on(self.device)
            layers = opened.network.layers_named(layer_names) if layer_names else _layer_before_head(opened.network)
            widths, request = self._widths(layers), Request(tuple(layers.values()), self.pool, images.ten_crop)
            inputs = [*self.source.files(opened), *set(images.names).difference(paths)]
            files = FeatureOutput(output, widths, paths, self.overwrite, inputs)
            files.guard.add_inputs(stamps.possibly_same_as(files.guard.foreign_files()))
            check_takes_images(opened, request)
            if ranks.count > 1:  # Hashing millions of paths takes a while.
                ranks.require_equal(key_for(0, *paths), "the images")
            ranks.require_equal(
                (widths, images.batch_size, request[1:], opened.weights.origin), "the weights, layers or options"
            )
            if not ranks.is_first:
                start = self._shared_start()
                runner = Runner(opened.network, opened.weights, self.device, start.precision or None)
                return _exhaust(image_results(runner, request, paths, images, ranks, start.inputs))
            recorder = Recorder(self.source, opened, layers, self.pool, request.views, self.device)
            job = ImageJob(recorder, paths, stamps, images.skip_bad)
            with files.saving(job, [len(paths)] * len(layers)) as saved:
                self._save_images(opened, request, images, job, saved)
                names, skipped = job.outcome()
                if not names:
                    raise no_readable_image()
                # No image is likely to be an earlier output, so the work has not waited for this check.
                files.guard.add_inputs(stamps.possibly_same_as([*files.guard.paths, *files.left_over()]))
                files.publish(saved, job.record(), names, skipped)
        _log_written(_shapes(len(names), widths), output, opened)
        if skipped:
            log_progress(f"Skipped {len(skipped):,} of the images; the output lists them.")

    def from_config(self, path: Path, output: Path | None = None, batch_size: int | None = None) -> None:
        """Writes the features that a FeatureExtractorConfig asks for. `output` and `batch_size` override its own."""
        started, opened, ranks = time.time_ns(), self.source.open_on(self.device), self.ranks
        network, config = opened.network, read_config(path, schema.FeatureExtractorConfig)
        if batch_size:
            config.input.batch_size = batch_size
        with concerning(path):
            features = _features_by_layer(config)
            layers = {name: network.layer(name) for name in features}
        widths, output = self._widths(layers), Path(output or config.output_file).expanduser()
        inputs = [*self.source.files(opened), path, *input_paths(config)]
        files = FeatureOutput(output, widths, None, self.overwrite, inputs)
        device, wanted = get_device(self.device), list(layers.values())
        ranks.require_equal((str(config), widths, opened.weights.origin), "the weights or the feature config")
        with concerning(path):
            for stream in image_streams(config.input):
                if (layer := network.layer(stream.layer_name)).is_input:
                    require_scale(opened, layer)
            dataset = Dataset(network, config.input, network.inputs_behind(wanted), ranks=ranks)
            passes = DatasetPasses(device, dataset, opened.weights, wanted, self.pool)
        with passes:
            files.guard.add_inputs(dataset.decoded_paths())
            with concerning(path):
                averagers = {name: Averager(own, passes, config.input.drop_last) for name, own in features.items()}
            if not ranks.is_first:
                start = self._shared_start()
                passes.resume(start.inputs, start.precision)
                return _exhaust(passes)
            for sentence in ignored_settings(config):
                warn(sentence)
            self._log_device(opened)
            recorder = Recorder(self.source, opened, layers, self.pool, passes.views, self.device)
            shapes = {name: (averager.rows, widths[name]) for name, averager in averagers.items()}
            with (
                DatasetJob(recorder, config, dataset, started) as job,
                files.saving(job, [rows for rows, _ in shapes.values()]) as saved,
            ):
                self._save_passes(passes, list(averagers.values()), job, saved)
                files.publish(saved, job.record())
        _log_written(shapes, output, opened)
        for name, averager in averagers.items():
            if averager.is_ragged:
                warn(f"the data does not fill the last averages of '{name}', so those rows are means of fewer samples.")

    def _save_images(
        self, opened: Imported, request: Request, images: ImageInputs, job: ImageJob, saved: SavedRows
    ) -> None:
        """Computes the rows that are not saved yet."""
        start = self._shared_start(job.resume(saved.kept))
        runner = Runner(opened.network, opened.weights, self.device, start.precision or None)
        results = image_results(runner, request, job.paths, images, self.ranks, start.inputs)
        with contextlib.closing(results), self.bar(job.total - start.inputs) as advance:
            for number, (batch, arrays) in enumerate(results):
                if not number:
                    self._log_device(opened)
                progress = job.add(batch.paths, batch.skipped, runner.precision_of(request) if arrays else "")
                saved.writer.append([mean_of_views(array, request) for array in arrays], progress)
                advance(len(batch.paths) + len(batch.skipped))

    def _save_passes(
        self, passes: DatasetPasses, averagers: Sequence[Averager], job: DatasetJob, saved: SavedRows
    ) -> None:
        """Computes the rows that are not saved yet."""
        start = self._shared_start(job.resume(saved.kept))
        passes.resume(start.inputs, start.precision)
        done, rows_per_step = start.inputs * passes.views, passes.batch_size * passes.views * self.ranks.count
        for averager in averagers:
            averager.skip(done)
        with self.bar(passes.rows - done) as advance:
            for arrays in passes:
                rows = [own.add(array) for own, array in zip(averagers, arrays, strict=True)]
                done += len(arrays[0])
                # The last batch is always computed again, as it decides whether the averages are ragged.
                is_boundary = done < passes.rows and not done % rows_per_step
                can_resume = is_boundary and all(averager.is_between_rows for averager in averagers)
                progress = job.add(done // passes.views, passes.precision)
                saved.writer.append(rows, progress if can_resume else None)
                advance(len(arrays[0]))

    def _shared_start(self, start: Progress = START) -> Progress:
        """Returns rank 0's `start` in every rank."""
        return self.ranks.broadcast_from_first(lambda: start)

    def _widths(self, layers: dict[str, Layer]) -> dict[str, int]:
        return {name: layer.shape.channels if self.pool else layer.shape.size for name, layer in layers.items()}

    def _log_device(self, opened: Imported) -> None:
        device = get_device(self.device)
        log_progress(describe_device(device, stated_precision(device, opened.network), faster="auto"))


def _exhaust(work: Iterable[object]) -> None:
    """Does this rank's part of the work, whose results go to rank 0."""
    for _ in work:
        pass


def _features_by_layer(config: schema.FeatureExtractorConfig) -> dict[str, schema.FeatureStreamConfig]:
    if not config.feature:
        raise ConvnetError('it names no layer; add one, as in: feature { layer: "output" }')
    features: dict[str, schema.FeatureStreamConfig] = {}
    for feature in config.feature:
        check_averages(feature)
        first = features.setdefault(feature.layer, feature)
        if (first.average_batches, first.average_online) != (feature.average_batches, feature.average_online):
            raise ConvnetError(f"it averages '{feature.layer}' in two ways, which would share a name; remove one.")
    return features


def _layer_before_head(network: Network) -> dict[str, Layer]:
    """Returns, by name, the layer that the head reads, or the output if there is no head."""
    head = find_head(network)
    layer = network.layers[head.edges[0].config.source] if head else network.last_output
    return {layer.name: layer}


def _shapes(rows: int, widths: dict[str, int]) -> Shapes:
    return {name: (rows, width) for name, width in widths.items()}


def _log_written(shapes: Shapes, output: Path, opened: Imported) -> None:
    by_rows: dict[int, list[str]] = {}
    for name, (rows, width) in shapes.items():
        by_rows.setdefault(rows, []).append(f"{name} ({width})")
    written = " and ".join(f"{rows:,} rows of {', '.join(names)}" for rows, names in by_rows.items())
    paths = ", ".join(map(str, layer_files(output, list(shapes))))
    origin = f", from {opened.weights.origin}" if opened.weights.origin else ""
    log_progress(f"Wrote {written} to {paths}{origin}.")
