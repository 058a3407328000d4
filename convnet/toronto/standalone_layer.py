"""Reads a data config's samples as one input layer gets them, for the tools that take a layer instead of a model."""

from pathlib import Path

from convnet.data.dataset import Dataset
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.pbtxt.schema import for_axis
from convnet.inference.dataset_passes import DatasetPasses
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning, suggestion
from cudamat.runtime.devices import get_device


class StandaloneLayer:
    """Holds a layer and its dataset. Unless it `normalizes`, it ignores the mean_file and all that depends on it."""

    def __init__(self, layer_path: Path, data_path: Path, normalizes: bool = True) -> None:
        layer, self.data = read_config(layer_path, schema.Layer), read_config(data_path, schema.DatasetConfig)
        needs_whole_rows = not normalizes and any(
            stream.normalize for stream in self.data.data_config if stream.layer_name in (layer.name, layer.tied_data)
        )
        for stream in () if normalizes else self.data.data_config:
            schema.clear(stream, "mean_file", "normalize", "pixelwise_normalize", "pca_noise_stddev")
            stream.preprocessed = True
        self.paths: list[str | Path] = [layer_path, data_path, *input_paths(self.data)]
        self._data_path = data_path
        layer.name = layer.tied_data or layer.name
        schema.clear(layer, "tied_data", "batch_normalize")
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
        schema.clear(layer, "image_size_y", "image_size_x")
        schema.clear(stream, "gpu_image_size_y", "gpu_image_size_x")


def _take_missing_sizes(layer: schema.Layer, stream: schema.DataStreamConfig) -> None:
    """Sizes the layer by the stream, for want of a patch_size. A layer with more channels than the stream is flat."""
    for axis in "yx":
        field = f"image_size_{axis}"
        is_missing = getattr(layer, field) <= 0 if layer.HasField(field) else layer.num_channels == stream.num_colors
        if is_missing and (size := getattr(stream, f"gpu_{field}") or for_axis(stream, "image_size", axis)):
            setattr(layer, field, size)
