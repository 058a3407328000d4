"""Computes small vision transformers for `hub_reference.Source`. Their positions are stored for a grid of 4x4."""

import numpy as np
from hub_reference import ACTIVATIONS, CLASSES
from PIL import Image
from scipy.special import softmax

WIDTH, HEADS, DEPTH, PATCH, GRID, EPSILON = 16, 2, 2, 8, 4, 0.01
CONFIG = {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
    "intermediate_size": 24,
    "image_size": GRID * PATCH,
    "patch_size": PATCH,
    "layer_norm_eps": EPSILON,
}


def pillow_bicubic(plane, size):
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize(size[::-1], Image.Resampling.BICUBIC))


def plain_bicubic(plane, size):
    """Interpolates between four neighbors with Keys' kernel for a = -0.75, and repeats the border."""
    for count in size:
        rows = []
        for center in (np.arange(count) + 0.5) * len(plane) / count - 0.5:
            near = np.floor(center).astype(int) + np.arange(-1, 3)
            t = np.abs(near - center)
            weights = np.where(t <= 1, np.polyval([1.25, -2.25, 0, 1], t), np.polyval([-0.75, 3.75, -6, 3], t))
            rows.append(weights @ plane[near.clip(0, len(plane) - 1)])
        plane = np.transpose(rows)
    return plane


def patches(s, name, x, positions, resize, bias=True):
    x = s.conv(name, x, WIDTH, PATCH, PATCH, bias=bias, pads=False)
    planes = [resize(plane.reshape(GRID, GRID), x.shape[1:3]) for plane in positions.T]
    return (x + np.stack(planes, 2)).reshape(len(x), -1, WIDTH)


def prefixed(x, *tokens):
    return np.concatenate([*(np.tile(own.reshape(1, -1, WIDTH), (len(x), 1, 1)) for own in tokens), x], 1)


def attention(*parts):
    q, k, v = (part.reshape(*part.shape[:2], HEADS, -1) for part in parts)
    weights = softmax(np.einsum("nqhc,nkhc->nhqk", q, k) / np.sqrt(WIDTH / HEADS), 3)
    return np.einsum("nhqk,nkhc->nqhc", weights, v).reshape(parts[0].shape)


def timm_vit(s, x, registers=0):
    """With registers, it has layer scales and positions for the patches only, and averages the patches."""
    more = {"reg_tokens": registers, "no_embed_class": True, "init_values": 1e-5, "global_pool": "avg"}
    sizes = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS, "patch_size": PATCH, "img_size": GRID * PATCH}
    s.timm("vit_tiny_patch16_224", **sizes, **more if registers else {})
    positions, first = s.draw("pos_embed", 1, GRID**2 + (not registers), WIDTH)[0], s.draw("cls_token", 1, 1, WIDTH)
    x = patches(s, "patch_embed.proj", x, positions[-(GRID**2) :], pillow_bicubic)
    x = prefixed(x, first, s.draw("reg_token", 1, registers, WIDTH)) if registers else prefixed(x, first + positions[0])
    for name in (f"blocks.{block}" for block in range(DEPTH)):
        scales = [s.draw(f"{name}.ls{number}.gamma", WIDTH) if registers else 1 for number in (1, 2)]
        y = s.linear(f"{name}.attn.qkv", s.norm(f"{name}.norm1", x, 1e-6), 3 * WIDTH)
        x = x + scales[0] * s.linear(f"{name}.attn.proj", attention(*np.split(y, 3, 2)), WIDTH)
        y = ACTIVATIONS["gelu"](s.linear(f"{name}.mlp.fc1", s.norm(f"{name}.norm2", x, 1e-6), 4 * WIDTH))
        x = x + scales[1] * s.linear(f"{name}.mlp.fc2", y, WIDTH)
    x = s.norm("fc_norm", x[:, 1 + registers :].mean(1), 1e-6) if registers else s.norm("norm", x[:, 0], 1e-6)
    return s.linear("head", x, CLASSES)


def _embeddings(s, name, x, resize=plain_bicubic, registers=0):
    positions = s.draw(f"{name}.position_embeddings", 1, GRID**2 + 1, WIDTH)[0]
    tokens = [s.draw(f"{name}.cls_token", 1, 1, WIDTH) + positions[0]]
    tokens += [s.draw(f"{name}.register_tokens", 1, registers, WIDTH)] if registers else []
    return prefixed(patches(s, f"{name}.patch_embeddings.projection", x, positions[1:], resize), *tokens)


def _self_attention(s, name, x):
    y = attention(*(s.linear(f"{name}.attention.attention.{part}", x, WIDTH) for part in ("query", "key", "value")))
    return s.linear(f"{name}.attention.output.dense", y, WIDTH)


def vit(s, x, classifies=True):
    s.config, root = CONFIG | {"model_type": "vit"}, "vit." * classifies
    s.processor = {"size": GRID * PATCH}
    x = _embeddings(s, f"{root}embeddings", x)
    for name in (f"{root}encoder.layer.{block}" for block in range(DEPTH)):
        x = x + _self_attention(s, name, s.norm(f"{name}.layernorm_before", x, EPSILON))
        y = s.linear(f"{name}.intermediate.dense", s.norm(f"{name}.layernorm_after", x, EPSILON), 24)
        x = x + s.linear(f"{name}.output.dense", ACTIVATIONS["gelu"](y), WIDTH)
    x = s.norm(f"{root}layernorm", x[:, 0], EPSILON)
    return s.linear("classifier", x, CLASSES) if classifies else np.tanh(s.linear("pooler.dense", x, WIDTH))


def dinov2(s, x, registers=0):
    """With registers, it has SwiGLU and a classifier."""
    kind = "dinov2_with_registers" if registers else "dinov2"
    s.config = CONFIG | {"model_type": kind, "num_register_tokens": registers, "use_swiglu_ffn": bool(registers)}
    s.processor, root = {"size": {"shortest_edge": 36}, "crop_size": GRID * PATCH}, f"{kind}." * bool(registers)
    s.draw(f"{root}embeddings.mask_token", 1, WIDTH)
    x = _embeddings(s, f"{root}embeddings", x, pillow_bicubic if registers else plain_bicubic, registers)
    for name in (f"{root}encoder.layer.{block}" for block in range(DEPTH)):
        y = _self_attention(s, name, s.norm(f"{name}.norm1", x, EPSILON))
        y = s.norm(f"{name}.norm2", x := x + y * s.draw(f"{name}.layer_scale1.lambda1", WIDTH), EPSILON)
        if registers:
            gate, up = np.split(s.linear(f"{name}.mlp.weights_in", y, 96), 2, 2)
            y = s.linear(f"{name}.mlp.weights_out", ACTIVATIONS["silu"](gate) * up, WIDTH)
        else:
            y = s.linear(f"{name}.mlp.fc2", ACTIVATIONS["gelu"](s.linear(f"{name}.mlp.fc1", y, 4 * WIDTH)), WIDTH)
        x = x + y * s.draw(f"{name}.layer_scale2.lambda1", WIDTH)
    x = s.norm(f"{root}layernorm", x, EPSILON)
    if not registers:
        return x[:, 0]
    return s.linear("classifier", np.concatenate([x[:, 0], x[:, 1 + registers :].mean(1)], 1), CLASSES)


def clip(s, x):
    s.config, name = {"model_type": "clip", "vision_config": CONFIG}, "vision_model.embeddings"
    s.processor = {"feature_extractor_type": "CLIPFeatureExtractor", "size": GRID * PATCH, "crop_size": GRID * PATCH}
    s.tensors |= {f"{name}.position_ids": np.arange(GRID**2 + 1), "logit_scale": np.array(4.6, np.float32)}
    s.draw("text_model.final_layer_norm.weight", 8)
    positions = s.draw(f"{name}.position_embedding.weight", GRID**2 + 1, WIDTH)
    x = patches(s, f"{name}.patch_embedding", x, positions[1:], plain_bicubic, bias=False)
    x = prefixed(x, s.draw(f"{name}.class_embedding", WIDTH) + positions[0])
    x = s.norm("vision_model.pre_layrnorm", x, EPSILON)
    for name in (f"vision_model.encoder.layers.{block}" for block in range(DEPTH)):
        y = s.norm(f"{name}.layer_norm1", x, EPSILON)
        y = attention(*(s.linear(f"{name}.self_attn.{part}_proj", y, WIDTH) for part in "qkv"))
        x = x + s.linear(f"{name}.self_attn.out_proj", y, WIDTH)
        y = s.linear(f"{name}.mlp.fc1", s.norm(f"{name}.layer_norm2", x, EPSILON), 24)
        x = x + s.linear(f"{name}.mlp.fc2", ACTIVATIONS["quick_gelu"](y), WIDTH)
    return s.linear("visual_projection", s.norm("vision_model.post_layernorm", x[:, 0], EPSILON), 6, bias=False)
