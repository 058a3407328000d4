"""Turns the settings of one of transformers' image processors into an input layer's `preprocessing`."""

import re
from typing import Any

from convnet.formats.hub.config import Config

INTERPOLATIONS = {0: "NEAREST", 1: "LANCZOS", 2: "BILINEAR", 3: "BICUBIC"}  # The keys are Pillow's numbers.
MIN_WARPED_SIDE = 384  # From this size on, ConvNeXt's processor stretches an image and does not crop it.
_COMMON = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    **{"rescale_factor": 1 / 255, "resample": 3, "size": 224, "crop_size": 224, "image_mean": 0.5, "image_std": 0.5},
}
_CLIP = {
    "do_center_crop": True,
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2, "default_to_square": True},
    "DeiT": {"size": 256, "do_center_crop": True, "default_to_square": True},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": 384, "crop_pct": 0.875, "default_to_square": False},
}
_SUFFIX = re.compile("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
Size = tuple[int, int]


def read_processor(config: Config, default_kind: str) -> tuple[Size, dict[str, Any]]:
    """Returns the height and the width of the processor's images, and the fields of Preprocessing."""
    key = "image_processor_type" if config.get("image_processor_type") else "feature_extractor_type"
    if (kind := _SUFFIX.sub("", str(config.get(key) or default_kind))) not in DEFAULTS:
        raise config.refuse(key, f"only the processors of {', '.join(DEFAULTS)} are supported")
    config = config.with_defaults(_COMMON | DEFAULTS[kind])
    for key, is_supported in (("do_resize", True), ("do_pad", False), ("use_square_size", False)):
        if config.flag(key) != is_supported:
            raise config.refuse(key)
    size, box, fit = _convnext_geometry(config) if kind == "ConvNext" else _geometry(config)
    if box[0] < size[0] or box[1] < size[1]:
        raise config.refuse("crop_size", f"a crop that is larger than the resized image, {box}, is not supported")
    factor = 255 * config.number("rescale_factor") if config.flag("do_rescale") else 255
    mean, std = map(config.numbers, ("image_mean", "image_std")) if config.flag("do_normalize") else ([0], [1])
    return size, {
        "fit": fit,
        **({"resize": box[0]} if len({*size}) == len({*box}) == 1 else {"box": box}),
        "crop_rounds_down": True,
        "interpolation": config.choice("resample", INTERPOLATIONS),
        "mean": [value / factor for value in mean],
        "std": [value / factor for value in std],
    }


def _geometry(config: Config) -> tuple[Size, Size, str]:
    """Returns the size of the crop, and the box that the image is resized to, with its fit."""
    crop = config.sides("crop_size") if config.flag("do_center_crop") else None
    if not (side := _shortest_edge(config)):
        return crop or config.sides("size"), config.sides("size"), "STRETCH"
    if not crop:
        raise config.refuse("size", "without do_center_crop the images would differ in size, which is not supported")
    return crop, (side, side), "CROP"


def _convnext_geometry(config: Config) -> tuple[Size, Size, str]:
    if not (side := _shortest_edge(config)) or config.flag("do_center_crop"):
        raise config.refuse("size", "ConvNeXt's processor needs a shortest_edge, and no do_center_crop")
    if side >= MIN_WARPED_SIDE:
        return (side, side), (side, side), "STRETCH"
    resized = int(side / config.number("crop_pct", 0.01, 1))
    return (side, side), (resized, resized), "CROP"


def _shortest_edge(config: Config) -> int | None:
    """Returns the length to which an image's shorter side is resized, or None if both sides are given."""
    if not isinstance(size := config.get("size"), dict):
        return None if config.flag("default_to_square") or isinstance(size, list) else config.count("size")
    given = {key for key, value in size.items() if value is not None}
    return config.part("size").count("shortest_edge") if given == {"shortest_edge"} else None
