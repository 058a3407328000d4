"""Gives all of a sample's images and masks the same random flip and crop."""

from collections.abc import Mapping

from convnet.data.images.raw_rows import REGION_FIELDS
from convnet.data.masks.rows import MaskRows
from convnet.data.streams.cropping import is_cropped
from convnet.data.streams.stream import Stream
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name, for_axis
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import Cropping

# These settings adjust the region that REGION_FIELDS pick. A mask can follow it only by being decoded in the same way.
DETAIL_FIELDS = ("min_scale", "random_rotate_max_angle", "context_factor", "center_on_bbox")


def align(network: Network, streams: Mapping[str, Stream], views: int) -> None:
    """Makes every stream draw the random numbers of the first input that is augmented.

    A target that is a map follows that input's flip and crop, whether or not its own stream states them.
    """
    inputs = [streams[layer.name] for layer in network.inputs if layer.name in streams]
    targets = [stream for stream in streams.values() if stream not in inputs]
    images = [stream for stream in inputs if _is_map(stream)]
    leader = next((stream for stream in images if _is_augmented(stream, views)), None)
    if leader:
        for target in targets:
            _unflatten(target, leader)
            if _is_map(target):
                _follow(target, leader, views)
            if any(network.layers[name].has_masks and own.padding for name, own in target.croppings.items()):
                raise ConvnetError("crop_padding would give the padded pixels of masks the class 0; remove it.")
        for stream in streams.values():
            stream.crop_seed_name = leader.crop_seed_name
    elif images and (masks := [target for target in targets if _is_map(target) and _is_augmented(target, 1)]):
        raise ConvnetError(
            f"the targets '{masks[0].config.layer_name}' are flipped or cropped at random, but the images "
            f"'{images[0].config.layer_name}' are not; give both data_configs the same settings."
        )


def is_map_beside(stream: Stream, images: Stream) -> bool:
    """Returns whether a stream's samples are maps, even if only their config or their likeness to `images` shows it."""
    return _is_map(stream) or (_is_map(images) and _as_image(stream, images) is not None)


def _is_map(stream: Stream) -> bool:
    """Returns whether the stream's samples have more than one pixel."""
    return any(cropping[3:5] != (1, 1) for cropping in stream.croppings.values())


def _unflatten(target: Stream, leader: Stream) -> None:
    """Makes the target of a flat layer a map, if its config or the shape of its rows shows it to be an image."""
    if cropping := _as_image(target, leader):
        target.croppings = dict.fromkeys(target.croppings, cropping)


def _as_image(target: Stream, leader: Stream) -> Cropping | None:
    stated = [for_axis(target.config, "image_size", axis) for axis in "yx"]
    height, width = stated if min(stated) > 0 else next(iter(leader.croppings.values()))[3:5]
    channels, remainder = divmod(target.rows.width, height * width)
    is_image = min(stated) > 0 or target.config.can_flip or list(target.rows.row_shape[-2:]) == [height, width]
    if is_image and not (remainder or target.indices or _is_map(target)):
        return Cropping(channels, height, width, height, width)
    return None


def _margin(cropping: Cropping) -> tuple[int, int]:
    """Returns how far a crop can move, vertically and horizontally."""
    padding = 2 * cropping.padding
    return cropping.stored_height + padding - cropping.height, cropping.stored_width + padding - cropping.width


def _moves(cropping: Cropping, views: int) -> bool:
    return any(_margin(cropping)) if cropping.translate else views > 1 and is_cropped(cropping)


def _region_settings(config: schema.DataStreamConfig) -> dict[str, object]:
    kind = enum_name(config, "data_type")
    if kind == "PHOTOS" and config.random_resized_crop:
        return {"random_resized_crop": True}
    if kind == "IMAGE_RAW" and any(getattr(config, field) for field in REGION_FIELDS):
        return {field: getattr(config, field) for field in REGION_FIELDS + DETAIL_FIELDS}
    return {}


def _is_augmented(stream: Stream, views: int) -> bool:
    return bool(_region_settings(stream.config)) or any(c.flip or _moves(c, views) for c in stream.croppings.values())


def _follow(mask: Stream, leader: Stream, views: int) -> None:
    """Gives a mask its leader's flip and crop, or raises an error if the two cannot line up."""
    subject = f"the targets '{mask.config.layer_name}' would not line up with the images '{leader.config.layer_name}'"
    wanted, own = _region_settings(leader.config), _region_settings(mask.config)
    if isinstance(mask.rows, MaskRows):  # It takes its images' regions.
        own = wanted
    if different := [field for field in wanted | own if (wanted.get(field) or None) != (own.get(field) or None)]:
        remedy = "remove it" if "random_resized_crop" in wanted else "read both as IMAGE_RAW with the same settings"
        raise ConvnetError(f"{subject}, because they differ in {different[0]}; {remedy}.")
    image = next(iter(leader.croppings.values()))
    for name, cropping in mask.croppings.items():
        if (cropping.flip and not image.flip) or (_moves(cropping, 1) and not _moves(image, 1)):
            field = "can_flip" if cropping.flip and not image.flip else "can_translate"
            raise ConvnetError(f"{subject}, because only the targets have {field}; set it for both, or for neither.")
        padding = cropping.padding or image.padding * (cropping[1:3] == image[1:3])
        mask.croppings[name] = followed = cropping._replace(flip=image.flip, translate=image.translate, padding=padding)
        if (_moves(image, views) or _moves(followed, views)) and _margin(followed) != _margin(image):
            spans = ["{}x{}".format(*_margin(each)) for each in (image, followed)]
            raise ConvnetError(
                f"{subject}: a crop can move by {spans[0]} pixels in the images, and by {spans[1]} in the targets. "
                "Store both at one scale and with the same margin, or remove can_translate and multiplicity."
            )
