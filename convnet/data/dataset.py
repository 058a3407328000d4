"""Opens a data config's streams, and checks them against the layers that they feed. This needs no device."""

from collections.abc import Mapping, Sequence

import numpy as np

from convnet.data.array_streams import array_rows
from convnet.data.arrays import arrays_named
from convnet.data.device.rows import DeviceRows
from convnet.data.dummy import DEFAULT_ROWS, DummyRows
from convnet.data.hdf5.rows import Hdf5Rows
from convnet.data.holding_out import keep_part
from convnet.data.images.box_rows import BoxRows, followed_layer
from convnet.data.images.config import describe_augmentation
from convnet.data.images.listing import ImageTargets, LabeledImages
from convnet.data.images.listing_cache import ListingCache
from convnet.data.images.raw_rows import CropRows, RawImageRows, WindowRows
from convnet.data.images.rows import ImageRows, class_rows, default_batch_size
from convnet.data.masks.listing import PairCache
from convnet.data.masks.rows import MaskRows, StoredMasks, array_masks
from convnet.data.rows import FIRST_CHUNK, Chunk, Rows
from convnet.data.streams.alignment import align
from convnet.data.streams.augmentation import augmentation_for, describe_mixing, describe_steps, mixing_for
from convnet.data.streams.recording import record, record_defaults
from convnet.data.streams.scaling import follow_layer, takes_pixels
from convnet.data.streams.sequences import sequences_of
from convnet.data.streams.stream import Stream
from convnet.data.tables.rows import TxtRows
from convnet.data.targets import target_rows
from convnet.data.text.rows import TextRows, check_widths
from convnet.data.video.rows import VideoRows
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn

# Other streams follow the videos' clips, TXT tables are joined by id to the streams before them, masks follow their
# images, and DUMMY streams are as long as the others.
OPENING_ORDER = {"VIDEO_RAW": -1, "TXT": 1, "MASKS": 1, "DUMMY": 2}


class Dataset:
    """Holds the `streams` that `layers` need, by the name of the layer that each names. Other streams stay closed.

    A dataset that `is_for_training` records its preprocessing and its classes in the model. PHOTOS and TEXT streams
    write a default batch size into `config`, if it has none; each of the `ranks` takes `batches_per_step` such
    batches in a step. The config's skip_bad applies only if the caller `may_skip`.

    `is_decoded` says that some stream decodes files, and `is_random` that some stream's rows differ from chunk to
    chunk. Only a dataset that is for training has `augmentations`, by stream, and a `mixing`.
    """

    def __init__(
        self,
        network: Network,
        config: schema.DatasetConfig,
        layers: Sequence[Layer],
        is_for_training: bool = False,
        may_skip: bool = False,
        ranks: Ranks = SINGLE_PROCESS,
        batches_per_step: int = 1,
    ) -> None:
        self.ranks, self.batches_per_step = ranks, batches_per_step
        self.network, self.config, self._is_for_training, self._may_skip = network, config, is_for_training, may_skip
        self.skipped: set[int] = set()  # the rows with unreadable images that `read` has met so far
        self._overridden: dict[str, list[str]] = {}
        self._configs = _by_layer(network, config)
        fed: dict[str, list[Layer]] = {}
        for layer in layers:
            fed.setdefault(network.data_owner(layer).name, []).append(layer)
        images = [name for name in fed if enum_name(self._config(name), "data_type") == "PHOTOS"]
        self._listings = ListingCache([(self._configs[name], network.layers[name]) for name in images])
        self._pairs = PairCache(config)
        self._opened: list[Rows] = []
        try:
            streams = {name: self._stream(name, fed[name]) for name in sorted(fed, key=self._opening_order)}
            self.streams = {name: streams[name] for name in fed}
            align(network, self.streams, config.multiplicity)
            augmented = self.streams if is_for_training else {}
            self.augmentations = {name: augmentation_for(network, self.streams, name) for name in augmented}
            self.mixing = mixing_for(network, self.streams, config) if is_for_training else None
            check_widths(texts := [rows for rows in self._opened if isinstance(rows, TextRows)])
            self.rows = _common_length(list(self.streams.values()), config.max_dataset_size)
            if config.hold_out:
                inputs = [stream for name, stream in self.streams.items() if network.layers[name].is_input]
                targets = [stream for stream in self.streams.values() if stream not in inputs]
                self.rows = keep_part(inputs, targets, self.rows, config, network.model.seed)
            ranks.require_equal(self.rows, "the number of its rows")
        except BaseException:
            self.close()
            raise
        jittered = [rows for rows in self._opened if isinstance(rows, RawImageRows) and rows.is_random]
        for rows in jittered:  # A mask must get the same jitter as its image.
            rows.key = jittered[0].key
        self.row_bytes = sum(stream.row_bytes for stream in self.streams.values())
        self.has_images = any(isinstance(rows, ImageRows) for rows in self._opened)
        self.has_masks = any(layer.has_masks for layer in layers)
        self._overlap = texts[0].overlap if texts else 1
        self.is_decoded = any(hasattr(rows, "decode") for rows in self._opened)
        self.is_random = any(getattr(rows, "is_random", False) for rows in self._opened)
        largest_batch = max(self.rows // (ranks.count * batches_per_step), 1)
        has_arrays = any(enum_name(stream, "data_type") == "ARRAYS" for stream in config.data_config)
        if (self.has_images or has_arrays or texts) and not config.HasField("batch_size"):
            config.batch_size = default_batch_size(largest_batch)
        elif (self.has_images or has_arrays) and is_for_training and config.batch_size > largest_batch:
            warn(f"{self.batch_description}, but there are only {self.rows} images; each batch has them all.")
            config.batch_size = largest_batch
        if self.mixing and config.batch_size == 1:
            warn(f"mixup and cutmix have no effect, because {self.batch_description}.")
            self.mixing = None

    @property
    def combined_batch_size(self) -> int:
        """Returns the number of samples in a step."""
        return self.config.batch_size * self.ranks.count * self.batches_per_step

    @property
    def batch_description(self) -> str:
        each = f" on each of {self.ranks.count} ranks" * (self.ranks.count > 1)
        each += f", with accumulate_steps {self.batches_per_step}" * (self.batches_per_step > 1)
        return f"batch_size is {self.config.batch_size}{each}"

    @property
    def steps_per_epoch(self) -> int:
        """Returns the number of full steps. It ignores chunks, so that a schedule does not depend on free memory.

        An epoch of text has as many characters as the text, however much the sequences overlap.
        """
        return max(int(self.rows / self._overlap) // max(self.combined_batch_size, 1), 1)

    def read(
        self, rows: np.ndarray, chunk: Chunk = FIRST_CHUNK, on_device: Mapping[str, DeviceRows] = {}
    ) -> list[np.ndarray]:
        """Returns an array for each stream, other than those that it decodes into their rows `on_device`.

        A sample whose image is skipped is replaced by another of these samples.
        """
        arrays, skipped = [], set()
        for name, stream in self.streams.items():
            if name in on_device:
                bad = stream.decode_into(on_device[name], rows, chunk)
            else:
                values, bad = stream.read(rows, chunk)
                arrays.append(values)
            skipped.update(bad)
        self.skipped.update(rows[list(skipped)].tolist())
        if len(skipped) == len(rows) and self._is_for_training:
            raise ConvnetError(f"{len(rows)} images in a row cannot be read, which is too many to skip; fix them.")
        if 0 < len(skipped) < len(rows):
            substitutes = np.resize(np.delete(np.arange(len(rows)), list(skipped)), len(skipped))
            for values in arrays:
                values[sorted(skipped)] = values[substitutes]
            for decoded in on_device.values():
                decoded.copy(sorted(skipped), substitutes)
        return arrays

    def describe_preprocessing(self) -> list[str]:
        """Returns a sentence for each input that is augmented, and for each whose stream overrides the model."""
        inputs = {name: stream for name, stream in self.streams.items() if self.network.layers[name].is_input}
        on_device = {name: describe_steps(augmentation) for name, augmentation in self.augmentations.items()}
        augmented = {name: describe_augmentation(s.config, on_device.get(name, ())) for name, s in inputs.items()}
        sentences = [f"Augmentation of '{name}': {steps}." for name, steps in augmented.items() if steps]
        if self.mixing:
            sentences.append(describe_mixing(self.mixing))
        return sentences + [
            f"The data of '{name}' replaces the {', '.join(fields)} of its preprocessing, in prediction too."
            for name, fields in self._overridden.items()
        ]

    def decoded_paths(self) -> list[str]:
        """Returns the paths of all images and videos."""
        return [path for rows in self._opened for path in getattr(rows, "paths", ())]

    def close(self) -> None:
        for rows in self._opened:
            if hasattr(rows, "close"):
                rows.close()

    def _config(self, name: str) -> schema.DataStreamConfig:
        if name not in self._configs:
            needs = "data" if self.network.layers[name].is_input else "targets"
            raise ConvnetError(f"layer '{name}' gets no {needs}; add a data_config with layer_name: \"{name}\".")
        return self._configs[name]

    def _opening_order(self, name: str) -> int:
        return OPENING_ORDER.get(enum_name(self._config(name), "data_type"), 0)

    def _stream(self, name: str, layers: list[Layer]) -> Stream:
        config, layer = self._config(name), self.network.layers[name]
        with concerning(f"data_config '{name}'"):
            self._opened.append(rows := self._rows(config, layer))
            if config.is_sequence and not isinstance(rows, DummyRows):
                self._opened.append(sequences_of(rows, config, self._opened))
            if layer.has_masks and not isinstance(rows, DummyRows | MaskRows):
                self._opened.append(StoredMasks(self._opened[-1], layer, self._is_for_training))
            stream = Stream(config, self._opened[-1], layers, name)
            if takes_pixels(config, layer):
                follow_layer(stream, layer)
                if self._is_for_training and (fields := record(stream, layer)):
                    self._overridden[name] = fields
            if self._is_for_training and layer.is_input and (bit_depth := getattr(rows, "bit_depth", 0)):
                layer.config.preprocessing.bit_depth = bit_depth
            return stream

    def _rows(self, config: schema.DataStreamConfig, layer: Layer) -> Rows:
        seed = self.network.model.seed
        if arrays := arrays_named(config.file_pattern):
            if layer.has_masks:
                return array_masks(arrays, self._opened, layer, self._is_for_training)
            return array_rows(config, arrays, layer, seed, self._is_for_training, self._may_skip)
        match enum_name(config, "data_type"):
            case "ARRAYS":
                raise ConvnetError("ARRAYS are for `convnet.train` to fill in; for a file, use HDF5.")
            case "HDF5":
                return Hdf5Rows(config)
            case "TXT":
                return TxtRows(config, layer, self._opened)
            case "TEXT":
                return TextRows(config, layer)
            case "DUMMY":
                return DummyRows(config, layer, seed, self._opened[-1].count if self._opened else DEFAULT_ROWS)
            case "IMAGE_RAW":
                return RawImageRows(config, layer, seed, self._may_skip)
            case "CROPS":
                return CropRows(config, layer, self._may_skip)
            case "SLIDING_WINDOW":
                return WindowRows(config, layer, self._may_skip)
            case "VIDEO_RAW":
                return VideoRows(config, layer)
            case "MASKS":
                return self._mask_rows(config, layer)
            case "BOUNDING_BOX":
                images = followed_layer(self.network, config)
                return BoxRows(config, self._config(images.name), images)
        return self._image_rows(config, layer)

    def _mask_rows(self, config: schema.DataStreamConfig, layer: Layer) -> Rows:
        if not layer.has_masks:
            raise ConvnetError(f"MASKS feed an output with 'activation: PIXEL_SOFTMAX', which {layer.label} is not.")
        pairs = self._pairs.of(config)
        for images in self._opened:
            if pairs and isinstance(images, ImageRows) and images.paths == pairs.images:
                return MaskRows(pairs.origin, pairs.masks, images, layer, self._is_for_training)
        raise ConvnetError("masks follow their images; give the input a PHOTOS stream with the same file_pattern.")

    def _image_rows(self, config: schema.DataStreamConfig, layer: Layer) -> Rows:
        if layer.has_masks:
            raise ConvnetError(f"{layer.label} takes a mask for each image; give it 'data_type: MASKS'.")
        pairs = self._pairs.of(config)
        images = LabeledImages(pairs.origin, pairs.images, []) if pairs else self._listings.of(config, layer)
        if layer.is_input:
            rows = ImageRows(config, images, layer, self.network.model.seed, self._may_skip)
            if self._is_for_training:
                record_defaults(layer)
            return rows
        if isinstance(images, ImageTargets):
            return target_rows(images.targets, layer, self._is_for_training)
        return class_rows(images, layer, self._is_for_training)


def _by_layer(network: Network, config: schema.DatasetConfig) -> dict[str, schema.DataStreamConfig]:
    configs: dict[str, schema.DataStreamConfig] = {}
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
