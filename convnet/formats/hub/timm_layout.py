"""Interprets the config.json that timm saves: the architecture's name, its arguments, and the preprocessing."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from convnet.formats.hub import convnext, mobile_tables, regnet, resnet, timm_vit
from convnet.formats.hub.config import Config
from convnet.formats.hub.mobile import Mobile
from convnet.support.errors import ConvnetError, suggestion

ARCHITECTURES: dict[str, Any] = {
    name: architecture
    for family in (resnet, regnet, mobile_tables, convnext, timm_vit)
    for name, architecture in family.ARCHITECTURES.items()
}
CLASSES = "num_classes"
FITS = {"center": "CROP", "squash": "STRETCH"}
DEFAULT_SETTINGS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
Reader = Callable[[Config, str], Any]


def _one_of(choices: dict[Any, Any]) -> Reader:
    return lambda config, key: config.choice(key, choices)


def _only(**defaults: Any) -> dict[str, tuple[str, Reader]]:
    """Returns entries for arguments that are supported only at these values."""
    return {key: ("", _one_of({value: None})) for key, value in defaults.items()}


def _is_set(config: Config, key: str) -> bool:
    return config.get(key) is not None


# These arguments of timm's constructors show in the tensors, or matter only in training, as do all that end in _rate.
IGNORED_ARGUMENTS = """in_chans num_classes base_width cardinality stem_width avg_down zero_init_last bn_momentum
    conv_mlp head_init_scale weight_init fix_init dynamic_img_size""".split()  # noqa: SIM905
# Each other argument has the field that it sets, if any, and the function that reads its value.
_CONVOLUTIONAL = _only(output_stride=32, act_layer="relu") | {"global_pool": ("", _one_of({"avg": None, "fast": None}))}
_FOUR_COUNTS = functools.partial(Config.counts, length=4)
ARGUMENTS: dict[type, dict[str, tuple[str, Reader]]] = {
    resnet.ResNet: _CONVOLUTIONAL
    | {"stem_type": ("", Config.get), "channels": ("", Config.get), "layers": ("depths", _FOUR_COUNTS)},
    regnet.RegNet: _CONVOLUTIONAL,
    Mobile: _CONVOLUTIONAL
    | {
        "act_layer": ("activation", Config.activation),
        "bn_eps": ("epsilon", Config.number),
        "pad_type": ("padding_same", _one_of({"same": True, "": False})),
    },
    convnext.ConvNext: _CONVOLUTIONAL
    | _only(kernel_sizes=convnext.KERNEL, patch_size=convnext.PATCH, conv_bias=True)
    | {
        "act_layer": ("activation", Config.activation),
        "depths": ("depths", _FOUR_COUNTS),
        "dims": ("widths", _FOUR_COUNTS),
        "ls_init_value": ("has_layer_scale", _is_set),
        "use_grn": ("has_response_norm", Config.flag),
        "stem_type": ("stem", _one_of({stem: stem for stem in ("patch", "overlap", "overlap_tiered")})),
        "norm_eps": ("epsilon", Config.number),
        "head_norm_first": ("normalizes_before_pool", Config.flag),
        "head_hidden_size": ("head_width", lambda config, key: config.count(key) if config.get(key) else 0),
    },
    timm_vit.Vit: _only(qk_norm=False, proj_bias=True, pos_embed="learn", dynamic_img_pad=False, use_naflex=False)
    | {
        "global_pool": ("averages", _one_of({"token": False, "avg": True})),
        "act_layer": ("activation", Config.activation),
        "img_size": ("size", Config.sides),
        "patch_size": ("patch", Config.square),
        "embed_dim": ("width", Config.count),
        "depth": ("depth", Config.count),
        "num_heads": ("heads", Config.count),
        "mlp_ratio": ("ratio", Config.number),
        "qkv_bias": ("has_qkv_bias", Config.flag),
        "init_values": ("has_layer_scale", lambda config, key: bool(config.get(key))),
        "class_token": ("has_class_token", Config.flag),
        "reg_tokens": ("registers", functools.partial(Config.count, minimum=0)),
        "no_embed_class": ("places_only_patches", Config.flag),
        "pre_norm": ("has_first_norm", Config.flag),
        "final_norm": ("has_last_norm", Config.flag),
        "fc_norm": ("normalizes_pooled", _one_of({None: None, False: False, True: True})),
    },
}


def named(name: str) -> Any:
    """Returns the architecture of that name, which may end in a pretrained tag."""
    if (name := name.partition(".")[0]) not in ARCHITECTURES:
        raise ConvnetError(
            f"the architecture '{name}' is not supported by name; use an ONNX export of it. "
            + suggestion(name, ARCHITECTURES)
        )
    return ARCHITECTURES[name]


def architecture_of(config: Config) -> Any:
    """Returns the config's architecture, changed by its `model_args`. It refuses any argument that it does not know."""
    architecture = named(str(config.get("architecture")))
    if isinstance(architecture, timm_vit.Vit) and _given_settings(config).get("input_size"):
        architecture = replace(architecture, size=_stated_size(config))
    # Older versions record a changed pool only at the top level.
    known, outer = ARGUMENTS[type(architecture)], {"global_pool": pool} if (pool := config.get("global_pool")) else {}
    arguments = Config(config.file, {**outer, **config.part("model_args").values})
    for key in arguments.values:
        if key in known:
            field, read = known[key]
            value = read(arguments, key)
            architecture = replace(architecture, **{field: value}) if field else architecture
        elif key not in IGNORED_ARGUMENTS and not key.endswith("_rate"):
            raise arguments.refuse(key)
    return architecture


def input_size(config: Config) -> tuple[int, int]:
    """Returns the height and the width at which the model was trained."""
    architecture = architecture_of(config)
    is_fixed = isinstance(architecture, timm_vit.Vit) and not config.part("model_args").flag("dynamic_img_size")
    return architecture.size if is_fixed else _stated_size(config)


def stated_classes(config: Config) -> int | None:
    """Returns the number of classes, if the config has it. The places are in timm's order of precedence."""
    places = [
        own for own in (config.part("model_args"), config, config.part("pretrained_cfg")) if _is_set(own, CLASSES)
    ]
    return places[0].count(CLASSES, minimum=0) if places else None


def preprocessing(config: Config, size: tuple[int, int]) -> dict[str, Any]:
    """Returns the fields of Preprocessing that reproduce timm's evaluation at that size."""
    own = settings(config)
    box = [math.floor(side / own.number("crop_pct", 0.01, 1)) for side in size]
    return {
        "fit": own.choice("crop_mode", FITS),
        "resize": min(box),
        "box": box if size[0] != size[1] else None,
        "interpolation": own.get("interpolation"),
        "mean": own.numbers("mean"),
        "std": own.numbers("std"),
    }


def settings(config: Config) -> Config:
    return Config(config.file, DEFAULT_SETTINGS | _given_settings(config))


def _given_settings(config: Config) -> dict[str, Any]:
    """Returns `pretrained_cfg`, which older files have at the top level. As in timm, an empty value is unset."""
    return {key: value for key, value in (config.part("pretrained_cfg").values or config.values).items() if value}


def _stated_size(config: Config) -> tuple[int, int]:
    _, height, width = settings(config).counts("input_size", 3)
    return height, width
