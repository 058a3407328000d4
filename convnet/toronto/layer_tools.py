"""Implements `compute_mean` and `test_data_handler`, which read a data config's samples as one layer gets them."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.data.dataset import Dataset
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.pbtxt.schema import for_axis
from convnet.inference.dataset_passes import DatasetPasses
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning, suggestion
from convnet.support.notices import ProgressBar, log_progress, no_bar, warn
from convnet.support.overwrite_guard import OverwriteGuard
from cudamat.runtime.devices import get_device

BATCH_VALUES = 1 << 20  # Their float64 copy fits in the processor's cache.
MAX_CORRELATED = 4096  # channels
MAX_SAMPLES, MAX_VALUES = 100, 1 << 25
MIN_SIDE, GAP = 48, 2  # in pixels of the sheet


class StandaloneLayer:
    """Holds a layer and its dataset. Unless it `normalizes`, it ignores the mean_file and all that depends on it."""

    def __init__(self, layer_path: Path, data_path: Path, normalizes: bool = True) -> None:
        layer, self.data = read_config(layer_path, schema.Layer), read_config(data_path, schema.DatasetConfig)
        needs_whole_rows = not normalizes and any(
            stream.normalize for stream in self.data.data_config if stream.layer_name in (layer.name, layer.tied_data)
        )
        for stream in () if normalizes else self.data.data_config:
            for field in ("mean_file", "normalize", "pixelwise_normalize", "pca_noise_stddev"):
                stream.ClearField(field)
            stream.preprocessed = True
        self.paths: list[str | Path] = [layer_path, data_path, *input_paths(self.data)]
        self._data_path = data_path
        layer.name = layer.tied_data or layer.name
        for field in ("tied_data", "batch_normalize"):
            layer.ClearField(field)
        names = [stream.layer_name for stream in self.data.data_config]
        if layer.name not in names:
            raise ConvnetError(f"{data_path} has no data_config for '{layer.name}'. {suggestion(layer.name, names)}")
        for index in reversed(range(len(names))):
            if names[index] != layer.name:
                del self.data.data_config[index]
        if needs_whole_rows:
            _undo_cropping(layer, self.data)
        _take_missing_sizes(layer, self.data.data_config[0])
        # A network needs an edge. This one never runs.
        reader = schema.Layer(name=f"{layer.name}'s reader", num_channels=1)
        model = schema.Model(layer=[layer, reader], edge=[schema.Edge(source=layer.name, dest=reader.name)])
        with concerning(layer_path):
            network = Network(model)
        self.layer = network.inputs[0]
        with concerning(data_path):
            self.dataset = Dataset(network, self.data, [self.layer])
        self.paths += self.dataset.decoded_paths()

    def passes(self, device: str | None) -> DatasetPasses:
        opened = get_device(device)
        with concerning(self._data_path):
            return DatasetPasses(opened, self.dataset, Weights([]), [self.layer])


def _undo_cropping(layer: schema.Layer, data: schema.DatasetConfig) -> None:
    """Gives the layer the size of the stored images, because `normalize` applies its mean before the crop."""
    stream, data.multiplicity = data.data_config[0], 1
    if layer.num_channels == stream.num_colors and all(for_axis(stream, "image_size", axis) for axis in "yx"):
        for axis in "yx":
            layer.ClearField(f"image_size_{axis}")
            stream.ClearField(f"gpu_image_size_{axis}")


def _take_missing_sizes(layer: schema.Layer, stream: schema.DataStreamConfig) -> None:
    """Sizes the layer by the stream, for want of a patch_size. A layer with more channels than the stream is flat."""
    for axis in "yx":
        field = f"image_size_{axis}"
        is_missing = getattr(layer, field) <= 0 if layer.HasField(field) else layer.num_channels == stream.num_colors
        if is_missing and (size := getattr(stream, f"gpu_{field}") or for_axis(stream, "image_size", axis)):
            setattr(layer, field, size)


def write_means(
    data_path: Path,
    layer_path: Path,
    output: Path,
    overwrite: bool = False,
    device: str | None = None,
    bar: ProgressBar = no_bar,
) -> None:
    """Writes a `mean_file` for the data that a data config feeds to an input layer."""
    standalone = StandaloneLayer(layer_path, data_path, normalizes=False)
    guard = OverwriteGuard("compute_mean", [output], overwrite, standalone.paths)
    layer, dataset, data = standalone.layer, standalone.dataset, standalone.data
    if data.batch_size < 1:
        raise ConvnetError(f"{data_path}: batch_size is {data.batch_size}; it must be 1 or more.")
    if data.drop_last:  # The config's batch size says only which rows count.
        dataset.rows = dataset.rows // data.batch_size * data.batch_size or dataset.rows
    data.batch_size = max(BATCH_VALUES // layer.shape.size, 1)
    moments = Moments(layer.frames, layer.frame.channels)
    with (
        standalone.passes(device) as passes,
        guard.replacing_hdf5() as file,
        bar(passes.rows) as advance,
    ):
        for (rows,) in passes:
            moments.add(rows)
            advance(len(rows))
        statistics = moments.statistics()
        file.update({name: values.astype(np.float32) for name, values in statistics.items()})
    if "pixel_cov" not in statistics:
        warn(f"{layer.label} has over {MAX_CORRELATED} channels, so pixel_cov, S and U are left out.")
    log_progress(f"Wrote {', '.join(statistics)} of {passes.rows:,} samples to {output}.")


class Moments:
    """Sums rows ordered [t][channel][y][x] in float64. It subtracts the first, so that a large mean cancels nothing."""

    def __init__(self, frames: int, channels: int) -> None:
        self._frames, self._channels, self._count = frames, channels, 0

    def add(self, rows: np.ndarray) -> None:
        values = rows.reshape(len(rows), self._frames, self._channels, -1)
        if not self._count:
            self._origin = values[0].astype(np.float64)
            self._sums, self._squares = np.zeros((2, *self._origin.shape))
            self._gram = np.zeros((self._channels,) * 2) if self._channels <= MAX_CORRELATED else None
        self._count += len(rows)
        shifted = values - self._origin
        self._sums += shifted.sum(axis=0)
        self._squares += np.einsum("ntcp,ntcp->tcp", shifted, shifted)
        if self._gram is not None:
            self._gram += _gram_matrix(shifted)

    def statistics(self) -> dict[str, np.ndarray]:
        offset = self._sums / self._count
        mean, variance = self._origin + offset, np.maximum(self._squares / self._count - offset**2, 0)
        pixel_mean = mean.mean(axis=(0, 2))
        spread = mean - pixel_mean[:, None]  # of the positions' means about their channel's
        pixel_std = np.sqrt((variance + spread**2).mean(axis=(0, 2)))
        rows = {"mean": mean, "std": np.sqrt(variance), "pixel_mean": pixel_mean, "pixel_std": pixel_std}
        statistics = {name: values.reshape(1, -1) for name, values in rows.items()}
        if self._gram is None:
            return statistics
        covariance = self._gram / self._count - _gram_matrix(offset) + _gram_matrix(spread)
        scale = np.where(pixel_std > 0, pixel_std, 1)
        correlation = covariance / (mean.size // self._channels) / np.outer(scale, scale)
        vectors, values, _ = np.linalg.svd(correlation, hermitian=True)
        return statistics | {"pixel_cov": correlation, "S": values, "U": vectors}


def _gram_matrix(values: np.ndarray) -> np.ndarray:
    """Returns the Gram matrix of the channels, which are the second to last axis."""
    lines = np.moveaxis(values, -2, 0).reshape(values.shape[-2], -1)
    return lines @ lines.T


def draw_samples(
    data_path: Path, layer_path: Path, output: Path | None = None, overwrite: bool = False, device: str | None = None
) -> None:
    standalone = StandaloneLayer(layer_path, data_path)
    output = output or Path(f"{data_path.stem}_cases.png")
    if output.suffix.lower() != ".png":
        raise ConvnetError(f"--output is '{output}'; name a file that ends in .png.")
    guard = OverwriteGuard("test_data_handler", [output], overwrite, standalone.paths)
    wanted = max(min(MAX_SAMPLES, MAX_VALUES // standalone.layer.shape.size), 1)
    standalone.data.batch_size = max(wanted // max(standalone.data.multiplicity, 1), 1)
    with standalone.passes(device) as passes:
        views = [rows for _, (rows,) in zip(range(min(passes.views, wanted)), passes, strict=False)]
    samples = np.stack(views, axis=1).reshape(-1, standalone.layer.shape.size)
    with guard.replacing() as (file,):
        Image.fromarray(_sheet(_tiles(samples, standalone.layer))).save(file, "PNG")
    log_progress(
        f"{data_path} has {standalone.dataset.rows:,} rows for {standalone.layer.label} ({standalone.layer.shape})."
    )
    each = f", in {len(views)} views each" * (len(views) > 1)
    span = f"Values run from {samples.min():.4g} (black) to {samples.max():.4g} (white)"
    log_progress(f"Drew the first {len(views[0])}{each}, in {output}. {span}.")


def _tiles(samples: np.ndarray, layer: Layer) -> np.ndarray:
    """Returns NHWC bytes. Frames stand side by side, and so do channels, unless there are three."""
    height, width, channels = layer.frame
    if height * width == 1:
        width, channels = channels, 1
    if height == 1 and math.isqrt(width) ** 2 == width:  # a flat row of a square image, such as MNIST's
        height = width = math.isqrt(width)
    colors = 3 if channels == 3 else 1
    low, high = float(samples.min()), float(samples.max())
    shades = np.rint((samples.astype(np.float64) - low) * (255 / (high - low or 1))).astype(np.uint8)
    planes = shades.reshape(len(samples), -1, colors, height, width).transpose(0, 3, 1, 4, 2)
    zoom = max(MIN_SIDE // max(height, width), 1)
    return planes.reshape(len(samples), height, -1, colors).repeat(zoom, 1).repeat(zoom, 2).repeat(3 // colors, 3)


def _sheet(tiles: np.ndarray) -> np.ndarray:
    """Arranges the tiles row by row, in a sheet that is about square."""
    count, height, width = len(tiles), tiles.shape[1] + GAP, tiles.shape[2] + GAP
    columns = min(math.ceil(math.sqrt(count * height / width)), count)
    framed = np.pad(tiles, ((0, -count % columns), (0, GAP), (0, GAP), (0, 0)), constant_values=128)
    return framed.reshape(-1, columns, height, width, 3).swapaxes(1, 2).reshape(-1, columns * width, 3)
