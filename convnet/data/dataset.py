"""A data config's streams, opened and checked against the layers that they feed. Needs no device."""

from collections.abc import Sequence

import numpy as np

from convnet.config.schema import Config, enum_name
from convnet.data.hdf5 import Hdf5Rows
from convnet.data.photos import ClassRows, PhotoRows, name_classes, usual_batch_size
from convnet.data.stream import Rows, Stream
from convnet.errors import ConvnetError, concerning
from convnet.layer import Layer
from convnet.network import Network
from convnet.notices import warn
from convnet.photos.listing import Labelled, find_labelled


class Dataset:
    """`streams` are by the name of the layer that each names. Those that none of `layers` needs are left closed.

    Photos leave in the model that its input takes such and, if the data `is_for_training`, what their classes are.
    They leave a batch size in `config` too, if it has none. Its skip_bad counts only if the caller `may_skip`.
    """

    def __init__(
        self,
        network: Network,
        config: Config,
        layers: Sequence[Layer],
        is_for_training: bool = False,
        may_skip: bool = False,
    ) -> None:
        self.network, self.config, self._is_for_training, self._may_skip = network, config, is_for_training, may_skip
        self.skipped: set[int] = set()  # the rows that `read` has met so far whose photos are bad
        self._listings: dict[str, Labelled] = {}
        configs = _by_layer(network, config)
        fed: dict[str, list[Layer]] = {}
        for layer in layers:
            fed.setdefault(network.data_owner(layer).name, []).append(layer)
        self.streams = {}
        for name, takers in fed.items():
            if name not in configs:
                needs = "data" if takers[0].is_input else "targets"
                raise ConvnetError(f"layer '{name}' gets no {needs}; add a data_config with layer_name: \"{name}\".")
            with concerning(f"data_config '{name}'"):
                self.streams[name] = Stream(configs[name], self._rows(configs[name], network.layers[name]), takers)
        self.rows = _common_length(list(self.streams.values()), config.max_dataset_size)
        self.row_bytes = sum(stream.rows.width * stream.rows.dtype.itemsize for stream in self.streams.values())
        self._photos = [stream.rows for stream in self.streams.values() if isinstance(stream.rows, PhotoRows)]
        self.has_photos = bool(self._photos)
        if self.has_photos and not config.HasField("batch_size"):
            config.batch_size = usual_batch_size(self.rows)
        elif self.has_photos and is_for_training and config.batch_size > self.rows:
            warn(f"batch_size is {config.batch_size}, but there are only {self.rows} photos; each batch has them all.")
            config.batch_size = self.rows

    @property
    def steps_per_epoch(self) -> int:
        """The whole batches. Chunks play no part, so that a schedule does not depend on free memory."""
        return max(self.rows // max(self.config.batch_size, 1), 1)

    def read(self, rows: np.ndarray, turn: int = 0) -> list[np.ndarray]:
        """An array for each stream. Other cases among these stand in for photos that were skipped."""
        arrays, skipped = [], set()
        for stream in self.streams.values():
            values, bad = stream.read(rows, turn)
            arrays.append(values)
            skipped.update(bad)
        self.skipped.update(rows[list(skipped)].tolist())
        if len(skipped) == len(rows) and self._is_for_training:
            raise ConvnetError(f"{len(rows)} photos in a row cannot be read, which is too many to skip; mend them.")
        if 0 < len(skipped) < len(rows):
            stand_ins = np.resize(np.delete(np.arange(len(rows)), list(skipped)), len(skipped))
            for values in arrays:
                values[sorted(skipped)] = values[stand_ins]
        return arrays

    def close(self) -> None:
        for photos in self._photos:
            photos.close()

    def _rows(self, config: Config, layer: Layer) -> Rows:
        if enum_name(config, "data_type") != "PHOTOS":
            return Hdf5Rows(config)
        if config.file_pattern not in self._listings:
            self._listings[config.file_pattern] = find_labelled(config.file_pattern)
        photos = self._listings[config.file_pattern]
        if layer.is_input:
            layer.config.preprocessing.SetInParent()
            return PhotoRows(config, photos, layer, self.network.model.seed, self._may_skip)
        if self._is_for_training:
            name_classes(layer, photos)
        return ClassRows(photos, layer)


def _by_layer(network: Network, config: Config) -> dict[str, Config]:
    configs: dict[str, Config] = {}
    for stream in config.data_config:
        layer = network.layer(stream.layer_name)
        if layer.name in configs or layer.config.tied_data or not (layer.is_input or layer.is_output):
            raise ConvnetError(f"{layer.label} is hidden, is tied, or has a stream already; remove this data_config.")
        configs[layer.name] = stream
    return configs


def _common_length(streams: Sequence[Stream], limit: int) -> int:
    first, *others = (stream.rows for stream in streams)
    for other in others:
        if other.count != first.count and not 0 < limit <= min(first.count, other.count):
            raise ConvnetError(
                f"{first.name} has {first.count} rows, but {other.name} has {other.count}; they must be equal."
            )
    return min(first.count, limit) if limit > 0 else first.count
