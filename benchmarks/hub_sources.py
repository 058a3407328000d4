"""Runs a model in timm or transformers, and saves one with random weights as they do."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image

_SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 40, "patch_size": 8}
_VIT, _DINOV2 = _SMALL | {"intermediate_size": 72}, _SMALL | {"image_size": 56, "mlp_ratio": 3}
_RESNET = {"embedding_size": 12, "hidden_sizes": [16, 24, 40], "depths": [2, 1, 2]}
_TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
_CLIP = {"vision_config": _VIT, "text_config": _TEXT, "projection_dim": 20}
_CROP = {"size": {"shortest_edge": 45}, "crop_size": {"height": 40, "width": 40}}
_PROCESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "ViT": ("ViTImageProcessor", {"size": {"height": 40, "width": 40}}),
    "Dinov2": ("BitImageProcessor", _CROP),
    "CLIP": ("CLIPImageProcessor", _CROP),
    "ResNet": ("ConvNextImageProcessor", {"size": {"shortest_edge": 40}}),
}
# Each of these small models of transformers has its class, its config's fields, and its constructor's arguments.
TRANSFORMERS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "vit": ("ViTModel", _VIT, {}),
    "vit-no-pooler": ("ViTModel", _VIT | {"qkv_bias": False, "layer_norm_eps": 0.1}, {"add_pooling_layer": False}),
    "vit-pooler": ("ViTModel", _VIT | {"pooler_output_size": 9, "pooler_act": "relu"}, {"use_mask_token": True}),
    "vit-classifier": ("ViTForImageClassification", _VIT | {"hidden_act": "gelu_new", "num_labels": 7}, {}),
    "dinov2": ("Dinov2Model", _DINOV2, {}),
    "dinov2-swiglu": ("Dinov2Model", _DINOV2 | {"use_swiglu_ffn": True}, {}),
    "dinov2-classifier": ("Dinov2ForImageClassification", _DINOV2 | {"num_labels": 7}, {}),
    "dinov2-registers": ("Dinov2WithRegistersModel", _DINOV2 | {"num_register_tokens": 3}, {}),
    "dinov2-registers-classifier": ("Dinov2WithRegistersForImageClassification", _DINOV2 | {"num_labels": 7}, {}),
    "clip": ("CLIPModel", _CLIP, {}),
    "clip-vision": ("CLIPVisionModel", _VIT | {"hidden_act": "gelu"}, {}),
    "clip-projection": ("CLIPVisionModelWithProjection", _VIT | {"projection_dim": 20}, {}),
    "clip-classifier": ("CLIPForImageClassification", _CLIP | {"num_labels": 7}, {}),
    "resnet": ("ResNetModel", _RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"}, {}),
    "resnet-basic": ("ResNetModel", _RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}, {}),
    "resnet-classifier": ("ResNetForImageClassification", _RESNET | {"num_labels": 7}, {}),
}


@torch.no_grad()
def save_random(name: str, folder: Path, **arguments: Any) -> Any:
    """Saves and returns one of timm's architectures, or one of `TRANSFORMERS`.

    The `arguments` go to timm's constructor, or to transformers' `save_pretrained`.
    """
    torch.manual_seed(0)
    if name in TRANSFORMERS:
        kind, fields, options = TRANSFORMERS[name]
        constructor = getattr(transformers, kind)
        model = _randomize(constructor(constructor.config_class(**fields), **options))
        model.save_pretrained(folder, **arguments)
        processor, settings = next(own for family, own in _PROCESSORS.items() if kind.startswith(family))
        getattr(transformers, processor)(**settings).save_pretrained(folder)
        return model
    with torch.device("meta"):  # Drawing timm's own initial weights would take longer than all the rest.
        model = timm.create_model(name, **arguments)
    for module in model.to_empty(device="cpu").modules():
        if isinstance(module, timm.layers.BlurPool2d):
            module.reset_parameters()
    timm.models._hub.save_for_hf(_randomize(model), folder, model_args=arguments, safe_serialization=True)
    return model


def _randomize(model: Any) -> Any:
    """Gives every tensor values under which each branch counts, and each batch norm about its input's statistics."""
    for key, values in model.state_dict().items():
        if not values.is_floating_point():
            values.zero_()
        elif values.ndim > 1 and key.endswith("weight"):
            values.uniform_(-1, 1).mul_((3 / values[0].numel()) ** 0.5)
        else:
            values.uniform_(*(0.4, 1) if key.endswith(("weight", "_var", "gamma", "lambda1")) else (-0.5, 0.5))
    if norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1
        model.train()(torch.randn(3, 3, 64, 64))
        for norm in norms:
            norm.running_var += 0.1  # A deep network would otherwise amplify rounding errors.
    return model.eval()


def load(source: str) -> tuple[Any, Callable[[Image.Image], Any]]:
    """Returns the model of a folder or a repository, and its own preprocessing."""
    is_folder = Path(source).is_dir()
    config = json.loads(Path(transformers.utils.cached_file(source, "config.json")).read_text())
    if "architecture" in config:
        model = timm.create_model(f"{'local-dir' if is_folder else 'hf-hub'}:{source}", pretrained=True).eval()
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(source, output_loading_info=True)
    if any(key.startswith("pooler.") for key in report["missing_keys"]):
        model.pooler = None
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    return model.float().eval(), lambda image: processor(image, return_tensors="pt").pixel_values[0]


@torch.no_grad()
def run(model: Any, x: Any) -> tuple[Any, Any]:
    """Returns the model's embedding, and its logits or, for a backbone, that embedding again."""
    if not isinstance(model, transformers.PreTrainedModel):
        maps = model.forward_features(x)
        if hasattr(model, "head_dist") and model.num_classes:  # The two classifiers read a token each.
            return maps[:, :2].mT.flatten(1), model.forward_head(maps)
        return model.forward_head(maps, pre_logits=True), model.forward_head(maps)
    options = {"interpolate_pos_encoding": True} if type(model).__name__.startswith(("ViT", "CLIP")) else {}
    if hasattr(model, "classifier"):
        seen = []
        with model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = model(x, **options).logits
        return seen[0].flatten(1), logits
    if hasattr(model, "visual_projection"):
        return (model.visual_projection(model.vision_model(x, **options).pooler_output),) * 2
    result = model(x, **options)
    return (result.last_hidden_state[:, 0] if result.pooler_output is None else result.pooler_output.flatten(1),) * 2
