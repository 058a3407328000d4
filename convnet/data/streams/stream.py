"""Checks one stream of a data config against the layers that it feeds, and reads its rows."""

import numpy as np

from convnet.data.device.rows import DeviceRows
from convnet.data.images.box_rows import BoxRows
from convnet.data.images.rows import ImageRows
from convnet.data.rows import FIRST_CHUNK, Chunk, Rows, location_of
from convnet.data.sizes import frames_per_row
from convnet.data.streams.cropping import cropping_for, is_cropped, refuse_image_fields
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.target_scale import target_statistics
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import open_hdf5, read_floats
from cudamat.ops.batches import Cropping
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Device

MAX_NOISE_CHANNELS = 64
MAX_SPARE_STATISTICS = 1 << 24  # A mean file with more values than this and than a row is not even read.


class Stream:
    """Prepares `rows` for `layers`, which are the layer that the config names and those whose data is tied to it.

    `statistics` holds the mean and the standard deviation, per channel or per element, or is empty. `noise` is as in
    `Source`. Streams with the same `crop_seed_name` draw the same crops and flips.
    """

    def __init__(self, config: schema.DataStreamConfig, rows: Rows, layers: list[Layer], name: str = "") -> None:
        self.config, self.rows = config, rows
        self.crop_seed_name, self.reverses_colors = name, False
        self.dtype = FLOAT32 if config.normalize_local else rows.dtype
        self.row_bytes = rows.width * self.dtype.itemsize
        unchecked = [layer for layer in layers if not layer.has_masks]  # The rows of masks check their own values.
        self.indices = min((layer.indices for layer in unchecked if layer.indices), key=len, default=None)
        self._are_lengths = layers[0].longest is not None
        self._frames = frames_per_row(config) if config.is_sequence else layers[0].frames
        if isinstance(rows, BoxRows):
            refuse_image_fields(config, "boxes")
            layers = []
        self.croppings = {layer.name: cropping_for(config, rows, layer, self._frames) for layer in layers}
        self._colors = self._color_count() if config.normalize_local else 0
        self.noise: np.ndarray | None = None
        self.statistics = self._read_statistics(layers)

    def read(self, rows: np.ndarray, chunk: Chunk = FIRST_CHUNK) -> tuple[np.ndarray, list[int]]:
        """Returns the rows' values, and the positions of skipped images. Each `chunk` has other random crops."""
        if hasattr(self.rows, "decode"):
            values, skipped = self.rows.decode(rows, chunk)
        else:
            values, skipped = self.rows.read(rows), []  # type: ignore[attr-defined]
        values = values.astype(self.dtype.storage, copy=self.config.normalize_local)
        self._finish(values, rows)
        return values, skipped

    def move_to(self, device: Device, is_reused: bool, ranks_on_device: int) -> bool:
        """Prepares for `decode_into`, and returns whether that is possible: the host must have nothing more to do."""
        is_plain = not (self.indices or self.reverses_colors or self._colors)
        return isinstance(self.rows, ImageRows) and is_plain and self.rows.move_to(device, is_reused, ranks_on_device)

    def move_back(self) -> None:
        assert isinstance(self.rows, ImageRows)
        self.rows.move_back()

    def decode_into(self, out: DeviceRows, rows: np.ndarray, chunk: Chunk) -> list[int]:
        assert isinstance(self.rows, ImageRows)
        return self.rows.decode_into(out, rows, chunk)

    def read_into(self, values: np.ndarray, rows: np.ndarray) -> None:
        if hasattr(self.rows, "read_into"):
            self.rows.read_into(values, rows)
            self._finish(values, rows)
        else:
            values[:] = self.read(rows)[0]

    def _finish(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Checks the values, and applies the channel order and normalize_local in place."""
        if self.indices:
            low, high, kind = self.indices[0], self.indices[-1], "lengths" if self._are_lengths else "labels"
            is_bad = ~((values >= low) & (values <= high) & (values == np.floor(values)))
            wanted = f"layer '{self.config.layer_name}' needs whole {kind} from {low} to {high}"
            self._refuse(values, rows, is_bad, wanted)
        elif values.dtype.kind == "f":
            self._refuse(values, rows, ~np.isfinite(values), "values must be finite in float32")
        if self.reverses_colors:
            colors = values.reshape(len(rows), self._frames, 3, -1)
            colors[:] = colors[:, :, ::-1]
        if self._colors:
            planes = values.reshape(len(rows), self._frames * self._colors, -1)
            planes -= planes.mean(axis=2, keepdims=True, dtype=np.float64).astype(np.float32)

    def _refuse(self, values: np.ndarray, rows: np.ndarray, is_bad: np.ndarray, wanted: str) -> None:
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            raise ConvnetError(f"{location_of(self.rows, rows[row])} holds {values[row, column]:g}, but {wanted}.")

    def _is_flat(self) -> bool:
        """Returns whether every layer is flat, and so says nothing about colors."""
        return all(
            self.rows.width // self._frames in (c.channels // self._frames, *c[1:3]) for c in self.croppings.values()
        )

    def _color_count(self) -> int:
        config, frame = self.config, self.rows.width // self._frames
        colors = config.num_colors
        if not config.HasField("num_colors") and not self._is_flat():
            colors = next(iter(self.croppings.values())).channels // self._frames
        elif not config.HasField("num_colors") and frame % colors:
            colors = 1
        if colors < 1 or self.rows.width % (colors * self._frames):
            raise ConvnetError(f"num_colors is {colors}, which does not divide the {frame} values of {self.rows.name}.")
        return colors

    def _read_statistics(self, layers: list[Layer]) -> tuple[np.ndarray, ...]:
        config, frame = self.config, self.rows.width // self._frames
        if config.pca_noise_stddev and not config.pixelwise_normalize:
            raise ConvnetError("pca_noise_stddev needs pixelwise_normalize, and a mean_file with U and S.")
        if isinstance(self.rows, ImageRows):
            return self.rows.statistics
        if layers and layers[0].config.target_std:
            return target_statistics(layers[0])
        if not (config.pixelwise_normalize or config.normalize):
            return ()
        if not config.mean_file:
            raise ConvnetError("to normalize, name the file of statistics in mean_file.")
        names = ("pixel_mean", "pixel_std") if config.pixelwise_normalize else ("mean", "std")
        with open_hdf5(config.mean_file) as file:
            limit = max(self.rows.width, MAX_SPARE_STATISTICS)
            mean, std = (read_floats(file, name, max_size=limit) for name in names)
            pca = [read_floats(file, name, max_size=limit) for name in "US"] if config.pca_noise_stddev else None
        if mean.size != std.size or mean.size not in self._sizes_of_statistics():
            unit = "colour (see num_colors)" if config.pixelwise_normalize else f"element of a row ({frame})"
            raise ConvnetError(
                f"'{names[0]}' and '{names[1]}' in {config.mean_file} have {mean.size} and {std.size} values; "
                f"each needs one per {unit}."
            )
        if pca:
            self._set_noise(pca[0], pca[1], mean.size, layers)
        frames = 1 if frame % mean.size else self._frames
        is_per_channel = {cropping.channels for cropping in self.croppings.values()} == {frames * mean.size}
        repeats = 1 if is_per_channel else self.rows.width // (frames * mean.size)
        return tuple(np.tile(np.repeat(x, repeats), frames) for x in (mean, np.where(std == 0, 1, std)))

    def _sizes_of_statistics(self) -> set[int]:
        """Returns the sizes that the mean and the standard deviation may have, for one frame or for all."""
        config, width, frames = self.config, self.rows.width, self._frames
        if not config.pixelwise_normalize:
            return {width, width // frames}
        colors = {config.num_colors}
        if not config.HasField("num_colors"):
            colors = {1, *(cropping.channels // frames for cropping in self.croppings.values())}
            colors |= {config.num_colors} if self._is_flat() else set()
        return {size for size in colors if size > 0 and width % (size * frames) == 0}

    def _set_noise(self, eigenvectors: np.ndarray, scales: np.ndarray, colors: int, layers: list[Layer]) -> None:
        if (eigenvectors.size, scales.size) != (colors**2, colors) or colors > MAX_NOISE_CHANNELS:
            raise ConvnetError(
                f"'U' and 'S' in {self.config.mean_file} have {eigenvectors.size} and {scales.size} values; "
                f"PCA noise on {colors} colors needs {colors**2} and {colors}, and takes up to "
                f"{MAX_NOISE_CHANNELS} colors."
            )
        self.noise = self.config.pca_noise_stddev * eigenvectors.reshape(colors, colors) * scales
        planes = self._frames * colors
        for layer in layers:
            cropping = self.croppings[layer.name]
            # The noise is drawn per channel, so a flat row must be split into channels.
            if colors > 1 and cropping.channels != planes:
                if layer.stored[:2] != (1, 1) or cropping.flip or cropping.padding or is_cropped(cropping):
                    raise ConvnetError(f"{layer.label} needs a channel for each of the {colors} colors of the noise.")
                length = self.rows.width // planes
                self.croppings[layer.name] = Cropping(planes, 1, length, 1, length)
