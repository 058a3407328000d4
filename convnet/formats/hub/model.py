"""Imports timm's pretrained ResNets from the Hugging Face Hub or from a folder. See docs/importing.md."""

import importlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from convnet.formats.draft import Draft, Imported
from convnet.formats.hub import files as hub_files
from convnet.formats.hub.resnet import ResNet, depths_of
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError, concerning
from convnet.support.text import decode, read_bytes

PREFIX, CONFIG, WEIGHTS = "hf:", "config.json", "model.safetensors"
IMAGENET_NAMES, IMAGENET_CLASSES = "microsoft/resnet-50", 1000  # timm keeps the names in its package, not on the Hub.
MAX_CLASSES = 1_000_000
FITS = {"center": "CROP", "squash": "STRETCH"}
TIMM_DEFAULTS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def is_hub_name(name: str) -> bool:
    return name.lower().startswith(PREFIX)


def read_hub(name: str, input_size: tuple[int, int] | None = None) -> Imported:
    """Imports hf:OWNER/MODEL or hf:FOLDER. Files that are in the cache are used without asking the Hub."""
    source = name[len(PREFIX) :]
    with concerning(name):
        folder = hub_files.folder_with(source, [CONFIG, WEIGHTS])
        config = _read_config(folder / CONFIG if folder else hub_files.download(source, CONFIG))
        depths = depths_of(config)  # An unsupported model is refused before the long download.
        tensors = _read_tensors(folder / WEIGHTS if folder else hub_files.download(source, WEIGHTS))
        draft = Draft(Path(source).absolute().name)
        resnet, settings = ResNet(draft, tensors), TIMM_DEFAULTS | _pretrained_settings(config)
        height, width = input_size or _size(settings)
        shape = Shape(height, width, resnet.input_channels)
        image = draft.input("input", shape, preprocessing=_preprocessing(settings, shape))
        return draft.finish(resnet.build(image, depths))


def class_names(name: str) -> list[str]:
    """Returns the model's own class names, or ImageNet's, which may take a download; or none if neither can be had.

    Where the model has `label_descriptions`, they replace its `label_names`, which are then ids such as n01440764.
    """
    try:
        config = _config_of(name[len(PREFIX) :])
        settings = _pretrained_settings(config)
        count = config.get("num_classes", settings.get("num_classes"))
        descriptions = config.get("label_descriptions") or settings.get("label_descriptions")
        names = config.get("label_names") or settings.get("label_names") or settings.get("labels")
        if not names and count == IMAGENET_CLASSES and "in1k" in str(settings.get("tag") or Path(name).name):
            names = _config_of(IMAGENET_NAMES).get("id2label")
    except ConvnetError:
        return []
    if isinstance(names, dict):  # The keys are indices, perhaps with gaps.
        size = count if isinstance(count, int) and count <= MAX_CLASSES else len(names)
        names = [names.get(str(number), number) for number in range(size)]
    if not isinstance(names, list) or (isinstance(count, int) and count != len(names)):
        return []
    described = descriptions if isinstance(descriptions, dict) else {}
    return [str(described.get(str(label)) or label) for label in names]


def _config_of(source: str) -> dict[str, Any]:
    folder = hub_files.folder_with(source, [CONFIG])
    return _read_config(folder / CONFIG if folder else hub_files.download(source, CONFIG, retry=False))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(decode(read_bytes(path), path))
    except (ValueError, RecursionError) as error:
        raise ConvnetError(f"{path} is not JSON ({error}); get it again.") from None
    if not isinstance(config, dict) or not all(
        isinstance(config.get(part) or {}, dict) for part in ("pretrained_cfg", "model_args")
    ):
        raise ConvnetError(f"{path} is not a model's config as timm saves it.")
    return config


def _pretrained_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `pretrained_cfg`, which older files have at the top level. As in timm, an empty value is unset."""
    return {key: value for key, value in (config.get("pretrained_cfg") or config).items() if value}


def _size(settings: dict[str, Any]) -> tuple[int, int]:
    match settings["input_size"]:
        case [_, int(height), int(width)] if min(height, width) > 0:
            return height, width
    raise ConvnetError(f"input_size in {CONFIG} is {settings['input_size']}; it must be [channels, height, width].")


def _preprocessing(settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
    fraction, mode = settings["crop_pct"], str(settings["crop_mode"])
    if not isinstance(fraction, int | float) or not 0.01 <= fraction <= 1:
        raise ConvnetError(f"crop_pct in {CONFIG} is {fraction!r}; it must be a number from 0.01 to 1.")
    if mode not in FITS:
        raise ConvnetError(f"crop_mode in {CONFIG} is '{mode}'; only {' and '.join(FITS)} are supported.")
    resize = math.floor(min(shape.height, shape.width) / fraction)
    return {"fit": FITS[mode], "resize": resize} | {key: settings[key] for key in ("interpolation", "mean", "std")}


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    safetensors = hub_files.require("safetensors")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            kinds = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            floats = [key for key in kinds if not key.endswith("num_batches_tracked")]
            if odd := [key for key in floats if kinds[key] not in ("F64", "F32", "F16", "BF16")]:
                raise ConvnetError(f"'{odd[0]}' in {path} holds {kinds[odd[0]]}; quantized weights are not supported.")
            if "BF16" in kinds.values():
                importlib.import_module("ml_dtypes")  # The import registers that type with NumPy.
            return {key: file.get_tensor(key) for key in floats}
    except (safetensors.SafetensorError, OSError) as error:
        raise ConvnetError(f"{path} is damaged or truncated ({error}); delete it, and get it again.") from None
