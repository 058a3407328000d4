"""One stream of a data config, checked against the layers that it feeds."""

import numpy as np

from convnet.config.schema import Config, for_axis
from convnet.data.hdf5 import Hdf5Rows
from convnet.data.photos import ClassRows, PhotoRows
from convnet.errors import ConvnetError
from convnet.files import open_hdf5, read_floats
from convnet.layer import Layer
from cudamat.ops.batches import Cropping

Rows = Hdf5Rows | PhotoRows | ClassRows


class Stream:
    """`layers` are the one that it names, and those whose data is tied to that one."""

    def __init__(self, config: Config, rows: Rows, layers: list[Layer]) -> None:
        self.config, self.rows = config, rows
        self.croppings = {layer.name: self._cropping(layer) for layer in layers}
        self.statistics = self._statistics()
        self._classes = min((layer.shape.size for layer in layers if layer.has_labels), default=0)

    def read(self, rows: np.ndarray, turn: int = 0) -> tuple[np.ndarray, list[int]]:
        """Their values, and the positions of photos that were skipped. Each `turn` has other random crops."""
        if isinstance(self.rows, PhotoRows):
            return self.rows.decode(rows, turn)
        return self._checked(self.rows.read(rows), rows), []

    def _checked(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self._classes:
            is_bad = ~((values >= 0) & (values < self._classes) & (values == np.floor(values)))
            wanted = f"layer '{self.config.layer_name}' needs whole labels from 0 to {self._classes - 1}"
        elif values.dtype.kind == "f":
            is_bad, wanted = ~np.isfinite(values), "values must be finite in float32"
        else:
            return values
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            raise ConvnetError(
                f"row {rows[row]} (from 0) of {self.rows.name} holds {values[row, column]:g}, but {wanted}."
            )
        return values

    def _cropping(self, layer: Layer) -> Cropping:
        if layer.has_labels:
            if self.rows.width != 1:
                raise ConvnetError(
                    f"{self.rows.name} has {self.rows.width} values per row, but a SOFTMAX layer takes one "
                    "class index; for a row of probabilities, use SOFTMAX_DIST."
                )
            for field in ("normalize", "pixelwise_normalize", "can_flip", "can_translate", "crop_padding"):
                if getattr(self.config, field):
                    raise ConvnetError(f"these rows are class labels, to which {field} cannot apply; remove it.")
            return Cropping(1, 1, 1, 1, 1)
        config, shape, padding = self.config, layer.shape, self.config.crop_padding
        stored = [for_axis(config, "image_size", axis) or own for axis, own in zip("yx", shape, strict=False)]
        is_cut = self.rows.width != shape.size
        crop = [
            getattr(config, f"gpu_image_size_{axis}") or (shape if is_cut else stored)[i] for i, axis in enumerate("yx")
        ]
        if not is_cut and crop == stored and not (config.can_flip or padding):
            stored = crop = [shape.height, shape.width]  # rows pass unchanged, whatever they are said to be
        if padding and not 0 < padding < min(crop):
            raise ConvnetError(
                f"crop_padding is {padding}; it must be at least 0, and less than the sides of the crop, which is "
                f"{crop[0]}x{crop[1]}. For a flat layer, give the stream's image_size."
            )
        channels, remainder = divmod(self.rows.width, max(stored[0] * stored[1], 1))
        fits = (*crop, channels) == shape or (layer.stored[:2] == (1, 1) and channels * crop[0] * crop[1] == shape.size)
        if (
            remainder
            or not fits
            or not all(0 < cut <= whole + 2 * padding for cut, whole in zip(crop, stored, strict=True))
        ):
            raise ConvnetError(
                f"{self.rows.name} has {self.rows.width} values per row, and {layer.label} takes {shape.size} "
                f"({shape}). Rows of {stored[0]}x{stored[1]} pixels cropped to {crop[0]}x{crop[1]} do not "
                "give that; change the layer, or the stream's image_size and gpu_image_size_y and _x."
            )
        axes = [size for size in self.rows.row_shape if size != 1]
        if len(axes) > 1 and axes != [size for size in (channels, *stored) if size != 1] and shape.size not in shape:
            raise ConvnetError(
                f"{self.rows.name} has rows of shape {tuple(self.rows.row_shape)}, but they must be flat or "
                f"(channels, height, width) = {(channels, *stored)}; transpose them."
            )
        if config.HasField("num_colors") and (is_cut or config.can_flip or padding) and config.num_colors != channels:
            raise ConvnetError(f"num_colors is {config.num_colors}, but {self.rows.name} has {channels}; correct it.")
        return Cropping(
            channels, stored[0], stored[1], crop[0], crop[1], config.can_translate, config.can_flip, padding
        )

    def _statistics(self) -> tuple[np.ndarray, ...]:
        """The mean and the deviation, per channel or per element; or nothing."""
        config, width = self.config, self.rows.width
        if isinstance(self.rows, PhotoRows):
            return self.rows.statistics
        if not (config.pixelwise_normalize or config.normalize):
            return ()
        if not config.mean_file:
            raise ConvnetError("to normalise, name the file of statistics in mean_file.")
        names = ("pixel_mean", "pixel_std") if config.pixelwise_normalize else ("mean", "std")
        with open_hdf5(config.mean_file) as file:
            mean, deviation = (read_floats(file, name) for name in names)
        channels = {cropping.channels for cropping in self.croppings.values()}
        colours = {config.num_colors} if config.HasField("num_colors") else {*channels, 1}
        if all(width in cropping[:3] for cropping in self.croppings.values()):  # a flat layer says nothing of colours
            colours.add(config.num_colors)
        sizes = {size for size in colours if size > 0 and width % size == 0} if config.pixelwise_normalize else {width}
        if mean.size != deviation.size or mean.size not in sizes:
            unit = "colour (see num_colors)" if config.pixelwise_normalize else f"element of a row ({width})"
            raise ConvnetError(
                f"'{names[0]}' and '{names[1]}' in {config.mean_file} have {mean.size} and {deviation.size} values; "
                f"each needs one per {unit}."
            )
        repeats = 1 if channels == {mean.size} else width // mean.size
        return np.repeat(mean, repeats), np.repeat(np.where(deviation == 0, 1, deviation), repeats)
