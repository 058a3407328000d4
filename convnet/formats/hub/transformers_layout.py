"""Describes the models that transformers saves: ViT, DINOv2, CLIP's image tower and ResNet.

Layers have the names of the checkpoint's modules, which start with the base model's if the checkpoint has a head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from convnet.formats.hub.blocks import Architecture, Blocks
from convnet.formats.hub.config import Config
from convnet.formats.hub.vit import Encoder, Names, first_token
from convnet.formats.pbtxt.heads import EMBEDDING
from convnet.support.errors import ConvnetError

HIDDEN_STATE, POOLED, LOGITS = "last_hidden_state", "pooler_output", "logits"  # These are aliases of layers.
BOTTLENECK_REDUCTION = 4

_VIT_NAMES = Names(
    patches="embeddings.patch_embeddings.projection",
    tokens="embeddings.patch_embeddings",
    class_token="embeddings.cls_token",
    registers="embeddings.register_tokens",
    positions="embeddings.position_embeddings",
    embeddings="embeddings",
    blocks="encoder.layer",
    last_norm="layernorm",
    norm1="layernorm_before",
    attention="attention",
    qkv=tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
    projection="attention.output.dense",
    norm2="layernorm_after",
    fc1=("intermediate.dense",),
    activation="intermediate",
    fc2="output.dense",
)
_DINOV2_NAMES = _VIT_NAMES._replace(
    norm1="norm1",
    scale1="layer_scale1.lambda1",
    norm2="norm2",
    fc1=("mlp.fc1",),
    activation="mlp.activation",
    fc2="mlp.fc2",
    scale2="layer_scale2.lambda1",
)
_GATED_NAMES = _DINOV2_NAMES._replace(fc1=("mlp.weights_in",), fc2="mlp.weights_out")
_CLIP_NAMES = Names(
    patches="embeddings.patch_embedding",
    tokens="embeddings.patches",
    class_token="embeddings.class_embedding",
    positions="embeddings.position_embedding.weight",
    embeddings="embeddings",
    first_norm="pre_layrnorm",  # The source spells it so.
    blocks="encoder.layers",
    last_norm="post_layernorm",
    norm1="layer_norm1",
    attention="self_attn",
    qkv=tuple(f"self_attn.{part}_proj" for part in "qkv"),
    projection="self_attn.out_proj",
    norm2="layer_norm2",
    activation="mlp.activation_fn",
)
# Since version 5, transformers has other names in memory, and can be told to save those.
_NEW: dict[str, Any] = {"qkv": tuple(f"attention.{part}_proj" for part in "qkv"), "projection": "attention.o_proj"}
_RENAMED = {
    _VIT_NAMES: _VIT_NAMES._replace(**_NEW, blocks="layers", fc1=("mlp.fc1",), activation="mlp.act", fc2="mlp.fc2"),
    _DINOV2_NAMES: _DINOV2_NAMES._replace(**_NEW),
    _GATED_NAMES: _DINOV2_NAMES._replace(**_NEW, fc1=("mlp.gate_proj", "mlp.up_proj"), fc2="mlp.down_proj"),
}
_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "image_size": 224,
    "hidden_act": "gelu",
    "qkv_bias": True,
}


@dataclass(frozen=True)
class Transformer:
    """Describes an encoder with one of the heads below. `base` names the base model in a checkpoint with a head."""

    encoder: Encoder
    base: str

    def _encode(self, blocks: Blocks) -> tuple[Encoder, str]:
        """Adds the encoder, under the names that the checkpoint uses, and returns it with its last layer."""
        names = self.encoder.names
        root = _root(blocks, self.base, names.class_token)
        if (new := _RENAMED.get(names)) and blocks.tensors.has(f"{root}{new.blocks}.0.{new.projection}.weight", False):
            names = new
        blocks.tensors.ignore(f"{root}embeddings.mask_token", f"{root}embeddings.position_ids")
        encoder = replace(self.encoder, names=names._replace(root=root))
        return encoder, encoder.build(blocks)


@dataclass(frozen=True)
class Vit(Transformer):
    pooler_activation: str

    def build(self, blocks: Blocks) -> str:
        encoder, x = self._encode(blocks)
        x = first_token(blocks, "class_token", blocks.alias(encoder.last_norm(blocks, x), HIDDEN_STATE))
        pooler = f"{encoder.names.root}pooler"
        if blocks.count_classes("classifier"):
            blocks.tensors.ignore(f"{pooler}.")
        elif width := blocks.count_classes(f"{pooler}.dense"):
            x = blocks.activation(pooler, blocks.fc(f"{pooler}.dense", x, width), self.pooler_activation)
            blocks.alias(x, POOLED)
        return _classifier(blocks, "classifier", x)


class Dinov2(Transformer):
    def build(self, blocks: Blocks) -> str:
        encoder, x = self._encode(blocks)
        x = blocks.alias(encoder.last_norm(blocks, x), HIDDEN_STATE)
        pooled = blocks.alias(first_token(blocks, "class_token", x), POOLED)
        if blocks.count_classes("classifier"):
            pooled = blocks.draft.layer("concat", "pooled", [pooled, encoder.mean_of_patches(blocks, "mean", x)])
        return _classifier(blocks, "classifier", pooled)


class Clip(Transformer):
    def build(self, blocks: Blocks) -> str:
        encoder, x = self._encode(blocks)
        blocks.alias(x, HIDDEN_STATE)
        blocks.tensors.ignore("text_model.", "text_projection.", "logit_scale")
        if blocks.count_classes("classifier"):
            blocks.tensors.ignore(encoder.names.root + encoder.names.last_norm)
            return _classifier(blocks, "classifier", encoder.mean_of_patches(blocks, "mean", x))
        x = blocks.alias(encoder.last_norm(blocks, first_token(blocks, "class_token", x)), POOLED)
        if width := blocks.count_classes("visual_projection"):
            x = blocks.alias(blocks.fc("visual_projection", x, width, has_bias=False), "image_embeds")
        return blocks.alias(x, EMBEDDING)


@dataclass(frozen=True)
class ResNet:
    stem: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    has_bottlenecks: bool
    activation: str
    strides_first_stage: bool
    strides_first_conv: bool  # A bottleneck's stride is in its first convolution, not in its second.

    def build(self, blocks: Blocks) -> str:
        root = _root(blocks, "resnet", "embedder.embedder.convolution.weight")
        x = blocks.image(f"{root}embedder.embedder.convolution")
        x = _unit(blocks, f"{root}embedder.embedder", x, self.stem, 7, 2, self.activation)
        x = blocks.draft.layer("max_pool", f"{root}embedder.pooler", x, 3, stride=2, padding=1)
        blocks.alias(x, f"{root}embedder")
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            for block in range(depth):
                stride = 2 if not block and (stage or self.strides_first_stage) else 1
                x = self._block(blocks, f"{root}encoder.stages.{stage}.layers.{block}", x, width, stride)
            blocks.alias(x, f"{root}encoder.stages.{stage}")
        x = blocks.alias(blocks.global_pool(f"{root}pooler", blocks.alias(x, HIDDEN_STATE)), POOLED)
        return _classifier(blocks, "classifier.1", x)

    def _block(self, blocks: Blocks, name: str, x: str, width: int, stride: int) -> str:
        if self.has_bottlenecks:
            inner, first = width // BOTTLENECK_REDUCTION, stride if self.strides_first_conv else 1
            convs = [(inner, 1, first), (inner, 3, stride // first), (width, 1, 1)]
        else:
            convs = [(width, 3, stride), (width, 3, 1)]
        y = x
        for number, conv in enumerate(convs):  # The source ignores hidden_act inside a block.
            y = _unit(blocks, f"{name}.layer.{number}", y, *conv, "RELU" if number < len(convs) - 1 else None)
        if stride > 1 or blocks.channels(x) != width:
            x = _unit(blocks, f"{name}.shortcut", x, width, 1, stride, None)
        return blocks.activation(name, blocks.add(f"{name}.sum", y, x), self.activation)


def _unit(blocks: Blocks, name: str, x: str, channels: int, kernel: int, stride: int, activation: str | None) -> str:
    x = blocks.batch_norm(f"{name}.normalization", blocks.conv(f"{name}.convolution", x, channels, kernel, stride))
    return blocks.alias(blocks.activation(f"{name}.activation", x, activation) if activation else x, name)


def _root(blocks: Blocks, base: str, key: str) -> str:
    return f"{base}." if blocks.tensors.has(f"{base}.{key}", False) else ""


def _classifier(blocks: Blocks, name: str, x: str) -> str:
    logits = blocks.classifier(name, x)
    return x if logits == x else blocks.alias(logits, LOGITS, "classifier")


def _encoder(config: Config, **fields: Any) -> Encoder:
    if config.flag("is_causal"):
        raise config.refuse("is_causal")
    given: dict[str, Any] = {
        "width": config.count("hidden_size"),
        "depth": config.count("num_hidden_layers"),
        "heads": config.count("num_attention_heads"),
        "hidden": config.count("intermediate_size"),
        "patch": config.square("patch_size"),
        "size": config.sides("image_size"),
        "activation": config.activation("hidden_act"),
        "epsilon": config.number("layer_norm_eps"),
        "has_qkv_bias": config.flag("qkv_bias"),
        "antialias": False,
    }
    return Encoder(**given | fields)


def _vit(config: Config) -> Vit:
    config = config.with_defaults(_DEFAULTS | {"patch_size": 16, "layer_norm_eps": 1e-12, "pooler_act": "tanh"})
    return Vit(_encoder(config, names=_VIT_NAMES), "vit", config.activation("pooler_act"))


def _dinov2(config: Config) -> Dinov2:
    own = {"patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4, "num_register_tokens": 4}
    config = config.with_defaults(_DEFAULTS | own)
    hidden = int(config.count("hidden_size") * config.number("mlp_ratio"))
    encoder = _encoder(config, names=_DINOV2_NAMES, hidden=hidden, has_layer_scale=True)
    if config.flag("use_swiglu_ffn"):
        hidden = (hidden * 2 // 3 + 7) // 8 * 8
        encoder = replace(encoder, names=_GATED_NAMES, hidden=hidden, activation="SILU", is_gated=True)
    if (model_type := config.get("model_type")) == "dinov2_with_registers":
        registers = config.count("num_register_tokens", minimum=0)
        encoder = replace(encoder, registers=registers, unplaced=registers, antialias=True)
    return Dinov2(encoder, model_type)


def _clip(config: Config) -> Clip:
    if config.get("model_type") == "clip":  # Older files have both parts, and then the first one counts.
        config = config.part("vision_config" if config.get("vision_config_dict") is None else "vision_config_dict")
    config = config.with_defaults(_DEFAULTS | {"patch_size": 32, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"})
    return Clip(_encoder(config, names=_CLIP_NAMES, has_first_norm=True, has_qkv_bias=True), "vision_model")


def _resnet(config: Config) -> ResNet:
    sizes = {"embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3]}
    config = config.with_defaults(sizes | {"layer_type": "bottleneck", "hidden_act": "relu"})
    return ResNet(
        config.count("embedding_size"),
        widths := config.counts("hidden_sizes"),
        config.counts("depths", len(widths)),
        config.choice("layer_type", {"bottleneck": True, "basic": False}),
        config.activation("hidden_act"),
        config.flag("downsample_in_first_stage"),
        config.flag("downsample_in_bottleneck"),
    )


# Each model type has the function that reads its config, and its default image processor.
MODEL_TYPES: dict[str, tuple[Callable[[Config], Architecture], str]] = {
    "vit": (_vit, "ViT"),
    "dinov2": (_dinov2, "Bit"),
    "dinov2_with_registers": (_dinov2, "Bit"),
    "clip": (_clip, "CLIP"),
    "clip_vision_model": (_clip, "CLIP"),
    "resnet": (_resnet, "ConvNext"),
}


def architecture_of(config: Config) -> Architecture:
    if (name := str(config.get("model_type"))) not in MODEL_TYPES:
        raise ConvnetError(
            f"the model type '{name}' is not supported by name; use an ONNX export of it. The supported types of "
            f"transformers are {', '.join(MODEL_TYPES)}."
        )
    if config.get("auto_map"):
        raise config.refuse("auto_map", "a model with code of its own is not supported, so use an ONNX export")
    return MODEL_TYPES[name][0](config)
