"""Builds vision transformers, for both timm and transformers. A token is a pixel of an image that is 1 wide."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convnet.formats.hub.blocks import Blocks
from convnet.formats.hub.positions import resample
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError

MAX_PATCHES = 1 << 16


class Names(NamedTuple):
    """Holds the names of a source's modules and tensors. The defaults are timm's.

    `root` comes before every name, and a block's own name before those from `norm1` on.
    """

    root: str = ""
    patches: str = "patch_embed.proj"
    tokens: str = "patch_embed"
    class_token: str = "cls_token"
    registers: str = "reg_token"
    positions: str = "pos_embed"
    embeddings: str = "pos_drop"
    first_norm: str = "norm_pre"
    blocks: str = "blocks"
    last_norm: str = "norm"
    norm1: str = "norm1"
    attention: str = "attn"
    qkv: tuple[str, ...] = ("attn.qkv",)  # The rows of several modules are stacked into one layer.
    projection: str = "attn.proj"
    scale1: str = "ls1.gamma"
    norm2: str = "norm2"
    fc1: tuple[str, ...] = ("mlp.fc1",)  # In a gated MLP, the gate's rows come first.
    activation: str = "mlp.act"
    fc2: str = "mlp.fc2"
    scale2: str = "ls2.gamma"


@dataclass(frozen=True)
class Encoder:
    """Describes a transformer from its patches to its last block."""

    width: int
    depth: int
    heads: int
    hidden: int  # This is the width of the MLP's hidden layer.
    patch: int
    size: tuple[int, int]  # The position embedding was learned for images of this height and width.
    activation: str = "GELU"
    is_gated: bool = False  # The MLP multiplies the activation by a second projection, as in SwiGLU.
    epsilon: float = 1e-6
    has_qkv_bias: bool = True
    has_layer_scale: bool = False
    has_first_norm: bool = False  # A norm follows the embeddings, and the patches have no bias, as in CLIP.
    has_class_token: bool = True
    registers: int = 0  # So many further tokens follow the class token.
    unplaced: int = 0  # So many of the class token and the registers, counted from the last, have no position.
    antialias: bool = True  # See `resample`.
    names: Names = Names()  # noqa: RUF009

    @property
    def prefix(self) -> int:
        """Returns the number of tokens before the patches."""
        return self.has_class_token + self.registers

    def build(self, blocks: Blocks) -> str:
        if self.width % self.heads:
            raise ConvnetError(f"its {self.width} channels do not form {self.heads} equal heads; check config.json.")
        root, x = self.names.root, self._embeddings(blocks)
        if self.has_first_norm:
            x = blocks.norm(root + self.names.first_norm, x, self.epsilon)
        for block in range(self.depth):
            x = self._block(blocks, f"{root}{self.names.blocks}.{block}", x)
        return blocks.alias(x, root + self.names.blocks)

    def last_norm(self, blocks: Blocks, x: str) -> str:
        return blocks.norm(self.names.root + self.names.last_norm, x, self.epsilon)

    def mean_of_patches(self, blocks: Blocks, name: str, x: str) -> str:
        return blocks.global_pool(name, tokens(blocks, f"{name}.patches", x, slice(self.prefix, None)))

    def _embeddings(self, blocks: Blocks) -> str:
        """Adds the patches, zeros in place of the other tokens, and one table that holds those and all positions."""
        draft, names = blocks.draft, self.names
        patches, name = names.root + names.patches, names.root + names.embeddings
        height, width = (side // self.patch for side in blocks.size)
        if not 1 <= height * width <= MAX_PATCHES:
            raise ConvnetError(
                f"an input of {blocks.size[0]}x{blocks.size[1]} has {height * width:,} patches of {self.patch} pixels; "
                f"choose an input size that gives from 1 to {MAX_PATCHES:,}."
            )
        x = blocks.image(patches)
        x = blocks.conv(patches, x, self.width, self.patch, self.patch, has_bias=not self.has_first_norm, padding=0)
        x = draft.reshape(names.root + names.tokens, x, Shape(height * width, 1, self.width))
        if self.prefix:
            x = draft.op(f"{name}.padded", x, "pad", before=(0, self.prefix, 0))
        table = self._table(blocks, (height, width)).T[..., None]
        return draft.op(name, x, "binary", table, function="ADD", weight_shape=table.shape)

    def _table(self, blocks: Blocks, grid: tuple[int, int]) -> np.ndarray:
        tensors, names, placed = blocks.tensors, self.names, self.prefix - self.unplaced
        old = self.size[0] // self.patch, self.size[1] // self.patch
        key = names.root + names.positions
        count = tensors.shape(key, (1, placed + math.prod(old), self.width))[1] - placed
        if count != math.prod(old):  # Both sources then take the grid to be square.
            old = (math.isqrt(max(count, 1)),) * 2
        positions = tensors.take(key, (1, placed + max(math.prod(old), 1), self.width))[0]
        learned = [(names.class_token, int(self.has_class_token)), (names.registers, self.registers)]
        rows = [tensors.take(names.root + own, (number, self.width)) for own, number in learned if number]
        patches = positions[placed:].reshape(*old, -1)
        patches = patches if old == grid else resample(patches, grid, self.antialias)
        table = np.concatenate([*rows, patches.reshape(-1, self.width)])
        table[:placed] += positions[:placed]
        return table

    def _block(self, blocks: Blocks, name: str, x: str) -> str:
        names, draft = self.names, blocks.draft
        y = blocks.norm(f"{name}.{names.norm1}", x, self.epsilon)
        filters, bias = self._stacked(blocks, name, names.qkv, 3 * self.width, self.has_qkv_bias)
        y = draft.conv(f"{name}.{names.attention}.qkv", y, filters, bias)
        y = draft.op(f"{name}.{names.attention}.heads", y, "attention", heads=self.heads)
        y = blocks.alias(blocks.linear(f"{name}.{names.projection}", y, self.width), f"{name}.{names.attention}")
        x = blocks.add(f"{name}.sum", self._scaled(blocks, f"{name}.{names.scale1}", y), x)
        y = self._hidden(blocks, name, blocks.norm(f"{name}.{names.norm2}", x, self.epsilon))
        y = blocks.alias(blocks.linear(f"{name}.{names.fc2}", y, self.width), f"{name}.mlp")
        return blocks.add(name, self._scaled(blocks, f"{name}.{names.scale2}", y), x)

    def _hidden(self, blocks: Blocks, name: str, x: str) -> str:
        act = f"{name}.{self.names.activation}"
        if not self.is_gated:
            return blocks.activation(act, blocks.linear(f"{name}.{self.names.fc1[0]}", x, self.hidden), self.activation)
        filters, bias = self._stacked(blocks, name, self.names.fc1, 2 * self.hidden, True)
        gate, up = (
            blocks.draft.conv(f"{name}.mlp.{half}_proj", x, filters[rows], None if bias is None else bias[rows])
            for half, rows in (("gate", slice(self.hidden)), ("up", slice(self.hidden, None)))
        )
        gate = blocks.activation(act, gate, self.activation)
        return blocks.draft.op(f"{name}.mlp.gated", [gate, up], "binary", function="MULTIPLY")

    def _stacked(
        self, blocks: Blocks, name: str, modules: tuple[str, ...], channels: int, has_bias: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the filters and the bias of one layer that computes the results of all `modules`."""

        def stack(role: str, *sizes: int) -> np.ndarray:
            shape = (channels // len(modules), *sizes)
            return np.concatenate([blocks.tensors.take(f"{name}.{module}.{role}", shape) for module in modules])

        return stack("weight", self.width, 1, 1), stack("bias") if has_bias else None

    def _scaled(self, blocks: Blocks, key: str, x: str) -> str:
        return blocks.layer_scale(key.rpartition(".")[0], x, key) if self.has_layer_scale else x


def tokens(blocks: Blocks, name: str, x: str, which: slice) -> str:
    height, _, channels = blocks.draft.shapes[x]
    return blocks.draft.select(name, x, range(channels), range(height)[which], [0])


def first_token(blocks: Blocks, name: str, x: str) -> str:
    return tokens(blocks, name, x, slice(1))
