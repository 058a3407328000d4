"""Checks every architecture that we know by name against timm, and the layouts of transformers, with random weights.

For each of timm's, it compares the tensors' names and shapes, and the attributes that those do not show, without
allocating any weights. Up to --max-parameters it also runs both on an input of an odd size, and compares each module
whose name is a layer's. A larger transformer runs with one block. Then it runs the cases in `ARGUMENTS`. It prints a
JSON line for each, and the exit status is 1 if anything differs.
"""

import argparse
import fnmatch
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hub_sources
import numpy as np
import timm
import torch
from comparisons import relative_error

import convnet
from convnet.formats.draft import Draft
from convnet.formats.hub.blocks import Blocks
from convnet.formats.hub.tensors import RandomTensors, Sizes
from convnet.formats.hub.timm_layout import ARCHITECTURES
from convnet.formats.pbtxt.schema import enum_name

MAX_ERROR = 1e-4
ACTIVATIONS = {
    **{"ReLU": "RECTIFIED_LINEAR", "ReLU6": "RELU6", "SiLU": "SILU", "GELU": "GELU", "QuickGELU": "QUICK_GELU"},
    **{"Sigmoid": "LOGISTIC", "Hardsigmoid": "HARD_SIGMOID", "Hardswish": "HARD_SWISH"},
}


_VIT, _SMALL = "vit_tiny_patch16_224", {"depth": 2, "embed_dim": 24, "num_heads": 2}
_MOBILE = """efficientnet_lite0 tf_efficientnetv2_b0 mobilenetv2_035 mobilenetv3_small_050 mobilenetv3_rw
tf_mobilenetv3_small_minimal_100 mobilenetv4_conv_small_035"""
# Each of these changes what a network computes or how it is saved. See `hub_sources.save_random`.
ARGUMENTS: list[tuple[str, dict[str, Any]]] = [
    ("resnet10t", {"layers": [1, 2, 1, 1], "channels": [8, 16, 16, 24], "stem_type": "", "avg_down": False}),
    ("seresnext26d_32x4d", {"cardinality": 2, "base_width": 8, "stem_width": 16, "channels": [16, 16, 32, 32]}),
    ("regnety_002", {"num_classes": 0, "drop_path_rate": 0.2, "global_pool": "fast"}),
    *[
        (name, {"act_layer": "mish", "bn_eps": 0.1, "pad_type": "" if name.startswith("tf_") else "same"} | more)
        for more in ({"num_classes": 0}, {"num_classes": 3})
        for name in _MOBILE.split()
    ],
    ("convnext_atto", {"dims": [8, 16, 24, 32], "depths": [1, 2, 1, 1], "norm_eps": 0.1, "act_layer": "silu"}),
    ("convnext_atto", {"use_grn": True, "conv_mlp": False, "stem_type": "overlap"}),
    ("convnext_atto", {"head_hidden_size": 20, "num_classes": 0, "act_layer": "relu"}),
    ("convnextv2_atto", {"head_norm_first": True, "norm_eps": 0.1, "ls_init_value": 0.1, "conv_mlp": False}),
    (_VIT, _SMALL | {"act_layer": "quick_gelu", "mlp_ratio": 2.5, "qkv_bias": False, "init_values": 0.1}),
    (_VIT, _SMALL | {"reg_tokens": 2, "img_size": [32, 48], "patch_size": 8, "pre_norm": True, "num_classes": 0}),
    (_VIT, _SMALL | {"reg_tokens": 2, "no_embed_class": True, "global_pool": "avg", "act_layer": "gelu_tanh"}),
    (_VIT, _SMALL | {"class_token": False, "global_pool": "avg", "fc_norm": False, "dynamic_img_size": False}),
    (_VIT, _SMALL | {"fc_norm": True}),
    (_VIT, _SMALL | {"final_norm": False, "global_pool": "avg"}),
    ("deit_tiny_distilled_patch16_224", _SMALL | {"num_classes": 0}),
    ("vit_giant_patch14_reg4_dinov2", _SMALL | {"img_size": 56}),
    *[(name, {"save_original_format": False}) for name in ("vit", "vit-classifier", "dinov2", "dinov2-swiglu", "clip")],
    ("dinov2-registers", {"max_shard_size": "20KB"}),
]


class Shapes(RandomTensors):
    """Records the shape of each tensor that is taken, and gives zeros that need no memory."""

    def __init__(self) -> None:
        self.taken: dict[str, Sizes] = {}

    def take(self, key: str, shape: Sizes) -> np.ndarray:
        self.taken[key] = shape
        return np.broadcast_to(np.zeros((), np.int8 if len(shape) == 4 else np.float32), shape)


def differences(name: str, model: Any) -> Iterator[str]:
    """Yields each way in which our architecture differs from timm's model, which may be on the meta device."""
    size = getattr(ARCHITECTURES[name], "size", (224, 224))
    ARCHITECTURES[name].build(Blocks(draft := Draft(name), shapes := Shapes(), size, model.num_classes))
    tensors = {key: values.shape for key, values in model.state_dict().items() if "num_batches" not in key}
    ours, theirs = ({(key, *(n for n in own[key] if n != 1)) for key in own} for own in (shapes.taken, tensors))
    yield from (f"tensor {tensor}" for tensor in sorted(ours ^ theirs))
    layers = {word: layer for layer in draft.configs.values() for word in (layer.name, *layer.alias)}
    edges = {
        word: [edge for edge in draft.builder.model.edge if edge.dest == layer.name] for word, layer in layers.items()
    }
    for key, module in model.named_modules():
        try:
            found, expected = _attributes(key, module, layers, edges)
        except KeyError:
            found, expected = "missing", "a layer"
        if found != expected:
            yield f"{key}: {found}, not {expected}"


def _attributes(key: str, module: Any, layers: dict[str, Any], edges: dict[str, Any]) -> tuple[Any, Any]:
    """Returns our values and timm's, of those attributes of a module that its tensors do not show."""
    if isinstance(module, torch.nn.Conv2d):
        (edge,), is_same = edges[key], isinstance(module, timm.layers.Conv2dSame)
        return (edge.stride, edge.padding, edge.padding_same), (module.stride[0], module.padding[0], is_same)
    if isinstance(module, torch.nn.BatchNorm2d):
        activation = ACTIVATIONS.get(type(getattr(module, "act", None)).__name__, "LINEAR")
        return (layers[key].bn_epsilon, enum_name(layers[key], "activation")), (np.float32(module.eps), activation)
    if isinstance(module, torch.nn.LayerNorm):
        return edges[key][0].layer_norm.epsilon, np.float32(module.eps)
    if isinstance(module, timm.layers.grn.GlobalResponseNorm):
        return edges[key][0].global_response_norm.epsilon, np.float32(module.eps)
    if isinstance(module, torch.nn.AvgPool2d | torch.nn.MaxPool2d | timm.layers.BlurPool2d):
        return edges[key][0].stride, module.stride
    if type(module).__name__ in ACTIVATIONS:
        layer = layers[key if key in layers else key.removesuffix(".act")]
        return enum_name(layer, "activation"), ACTIVATIONS[type(module).__name__]
    if isinstance(module, timm.layers.Attention):
        return edges[f"{key}.heads"][0].attention.heads, module.num_heads
    if hasattr(module, "has_skip"):
        return len(edges[key]) > 1, module.has_skip
    return None, None


def largest_error(model: Any, folder: Path, size: tuple[int, int], device: str | None) -> tuple[float, int]:
    """Returns the largest relative error of the output and of the modules, and the number of arrays compared."""
    network = convnet.load(f"hf:{folder}", device=device, input_size=size, precision="float32")
    layers, expected = network._opened.network.layers.values(), {}
    names = {word for layer in layers for word in (layer.name, *layer.config.alias)}

    def keep(key: str, y: Any) -> None:
        if isinstance(y, torch.Tensor):
            expected[key] = y.numpy().copy()

    for key, module in model.named_modules():
        if key in names:
            module.register_forward_hook(lambda _, __, y, key=key: keep(key, y))
    x = torch.randn(2, 3, *size)
    embedding, output = hub_sources.run(model, x)
    keep("embedding", embedding)
    errors = [relative_error(network.predict(x.numpy()), output.numpy())]
    for key, ours in network.features(x.numpy(), list(expected)).items():
        theirs = expected[key]
        if theirs.ndim == 3 or (theirs.ndim == ours.ndim == 4 and theirs.shape != ours.shape):
            theirs = np.moveaxis(theirs, -1, 1)
        errors.append(relative_error(ours.reshape(2, -1), theirs.reshape(2, -1)))
    return float(np.max(errors)), len(errors)


def run_both(name: str, device: str | None, **arguments: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model, size = hub_sources.save_random(name, Path(folder), **arguments), (67, 82)
        if getattr(ARCHITECTURES.get(name), "is_antialiased", False) or "_aa_" in name:
            size = 64, 96  # Their branches differ in size where a side is odd.
        elif hasattr(model, "patch_embed"):
            model.set_input_size(size)
        elif name == "clip-classifier":  # It cannot resample its positions.
            size = (model.config.vision_config.image_size,) * 2
        error, count = largest_error(model, Path(folder), size, device)
    return {"error": error, "compared": count}


def check(name: str, max_parameters: float, device: str | None = None) -> dict[str, Any]:
    if name in hub_sources.TRANSFORMERS:
        return run_both(name, device)
    with torch.device("meta"):
        model = timm.create_model(name)
    parameters = sum(values.numel() for values in model.parameters())
    line = {"parameters": parameters, "differences": list(differences(name, model))[:5]}
    if parameters <= max_parameters:
        return line | run_both(name, device)
    return line | run_both(name, device, depth=1) if max_parameters and hasattr(model, "patch_embed") else line


def passes(line: dict[str, Any]) -> bool:
    return not line.get("differences") and line.get("error", 0) <= MAX_ERROR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="NAME", help="it may have wildcards")
    parser.add_argument("--max-parameters", type=float, default=6e7)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    names = [*hub_sources.TRANSFORMERS, *ARCHITECTURES]
    if not (names := [name for name in names if any(fnmatch.fnmatch(name, own) for own in arguments.patterns)]):
        parser.error("no architecture has such a name")
    results = []
    for name, own in [*((name, {}) for name in names), *(case for case in ARGUMENTS if case[0] in names)]:
        try:
            line = (
                run_both(name, arguments.device, **own)
                if own
                else check(name, arguments.max_parameters, arguments.device)
            )
        except convnet.ConvnetError as error:
            line = {"differences": [str(error)]}
        results.append(passes(line))
        print(json.dumps({"name": name, "passes": results[-1]} | line | own), flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
