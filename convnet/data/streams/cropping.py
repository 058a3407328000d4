"""Checks a stream's rows against a layer, and works out how the layer's input is cropped from them."""

from collections.abc import Collection

from convnet.data.rows import Rows
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.schema import for_axis
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import Cropping

IMAGE_FIELDS = (
    *("normalize", "pixelwise_normalize", "normalize_local", "pca_noise_stddev"),
    *("can_flip", "can_translate", "crop_padding"),
)


def is_cropped(cropping: Cropping) -> bool:
    """Returns whether the crop has another size than the stored image."""
    return (cropping.height, cropping.width) != (cropping.stored_height, cropping.stored_width)


def refuse_image_fields(config: schema.DataStreamConfig, kind: str, allowed: Collection[str] = ()) -> None:
    for field in IMAGE_FIELDS:
        if getattr(config, field) and field not in allowed:
            raise ConvnetError(f"these rows are {kind}, to which {field} cannot apply; remove it.")


def cropping_for(config: schema.DataStreamConfig, rows: Rows, layer: Layer, frames: int) -> Cropping:
    """Returns how a row becomes the layer's values, or raises an error if it cannot."""
    if layer.indices and (layer.is_input or layer.activation == "FRAME_SOFTMAX"):
        if rows.width != (wanted := layer.row.size):
            what = "a length" if layer.longest is not None else f"an index for each of its {wanted} frames"
            raise ConvnetError(f"{rows.name} has {rows.width} values per row, but {layer.label} takes {what}.")
        refuse_image_fields(config, "whole numbers")
        return Cropping(wanted, 1, 1, 1, 1)
    if layer.has_labels:
        if rows.width != 1:
            receiver, remedy = "a SOFTMAX layer", "for a row of probabilities, use SOFTMAX_DIST"
            if layer.activation != "SOFTMAX":
                receiver, remedy = "a hinge loss", "store the index of each row's class"
            raise ConvnetError(
                f"{rows.name} has {rows.width} values per row, but {receiver} takes one class index; "
                f"{'set pick_first' if config.is_sequence and not config.pick_first else remedy}."
            )
        refuse_image_fields(config, "class labels")
        return Cropping(1, 1, 1, 1, 1)
    if layer.has_masks:
        refuse_image_fields(config, "masks", allowed=("can_flip", "can_translate"))
    shape, padding = layer.row, config.crop_padding
    stored = [for_axis(config, "image_size", axis) or own for axis, own in zip("yx", shape, strict=False)]
    stored = list(getattr(rows, "image_size", stored))
    needs_crop = rows.width != shape.size
    crop = [
        getattr(config, f"gpu_image_size_{axis}") or (shape if needs_crop else stored)[i] for i, axis in enumerate("yx")
    ]
    if not needs_crop and crop == stored and not (config.can_flip or padding):
        stored = crop = [shape.height, shape.width]  # The rows pass unchanged, whatever size the config states.
    if padding and not 0 < padding < min(crop):
        raise ConvnetError(
            f"crop_padding is {padding}; it must be at least 0, and less than the sides of the crop, which is "
            f"{crop[0]}x{crop[1]}. For a flat layer, give the stream's image_size."
        )
    channels, remainder = divmod(rows.width, max(stored[0] * stored[1], 1))
    fits = (*crop, channels) == shape or (layer.stored[:2] == (1, 1) and channels * crop[0] * crop[1] == shape.size)
    if (
        remainder
        or not fits
        or not all(0 < side <= whole + 2 * padding for side, whole in zip(crop, stored, strict=True))
    ):
        size = f"a mask of {shape.height}x{shape.width}" if layer.has_masks else layer.size_in_words
        raise ConvnetError(
            f"{rows.name} has {rows.width} values per row, and {layer.label} takes {shape.size} "
            f"({size}). Rows of {stored[0]}x{stored[1]} pixels cropped to {crop[0]}x{crop[1]} do not "
            "give that; change the layer, or the stream's image_size and gpu_image_size_y and _x."
        )
    axes, *allowed = (
        [size for size in sizes if size != 1]
        for sizes in (rows.row_shape, (channels, *stored), (frames, channels // frames, *stored))
    )
    if len(axes) > 1 and axes not in allowed and shape.size not in shape:
        form = f"(frames, channels, height, width) = {(frames, channels // frames, *stored)}"
        raise ConvnetError(
            f"{rows.name} has rows of shape {tuple(rows.row_shape)}, but they must be flat or "
            f"{form if frames > 1 else f'(channels, height, width) = {(channels, *stored)}'}; transpose them."
        )
    if (
        config.HasField("num_colors")
        and (needs_crop or config.can_flip or padding)
        and config.num_colors * frames != channels
    ):
        raise ConvnetError(f"num_colors is {config.num_colors}, but {rows.name} has {channels / frames:g}; correct it.")
    return Cropping(channels, stored[0], stored[1], crop[0], crop[1], config.can_translate, config.can_flip, padding)
