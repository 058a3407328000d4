"""Multiplies activations by activations: batched matmuls, and attention. A pixel is a row, and a channel a column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import ceil_div, check_images, images, pixels_of
from cudamat.ops.launching import image_launch
from cudamat.ops.rearrange import gather
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

TILE, TILE_THREADS = 64, 256
HEAD_ALIGNMENT, MAX_MMA_DEPTH, MAX_WARPS = 8, 128, 4
MIN_LONG_QUERIES = 768  # From here on, a warp takes two strips, whose partly filled last block then costs little.


def matmul(
    a: Buffer, b: Buffer, out: Buffer, count: int, transposes: tuple[bool, bool], epilogue: Epilogue = PLAIN
) -> list[Launch]:
    """Multiplies `count` pairs of matrices, among which the pixels of each buffer are divided."""
    epilogue.check("matmul", out)
    (rows, depth), (b_depth, columns) = (
        (pixels_of(x) // count, x.shape[3])[:: -1 if is_transposed else 1]
        for x, is_transposed in zip((a, b), transposes, strict=True)
    )
    for operand in (a, b):
        check_images("matmul", operand)
    if (depth, count * rows, columns) != (b_depth, pixels_of(out), out.shape[3]):
        raise ShapeError(f"matmul: {count} matrices of {a} and of {b} do not make {out}")
    constants: dict[str, Constant] = {"M": rows, "DEPTH": depth, "A_PITCH": a.pitch, "B_PITCH": b.pitch}
    constants |= {"TRANSPOSE_A": transposes[0], "TRANSPOSE_B": transposes[1]}
    if not out.device.is_gpu:
        launch = image_launch("matmul", [a, b], out, epilogue, constants)
    else:
        kernel = specialize("matmul", A=a.dtype, B=b.dtype, **constants, **epilogue.constants(out))
        blocks = count * ceil_div(rows, TILE) * ceil_div(out.pitch, TILE)
        launch = KernelLaunch(kernel, blocks, TILE_THREADS, (a, b, epilogue.argument(out)), [out])
    launch.flops = 2 * count * rows * depth * columns
    return [launch]


class Heads(NamedTuple):
    """Locates the queries, the keys or the values: each head has `depth` channels of `buffer`, from `start` on."""

    buffer: Buffer
    start: int
    depth: int


class AttentionPlan(NamedTuple):
    """Describes a block of `attention_mma.cu`: its warps, their strips of 16 queries, and its tile of keys."""

    warps: int
    strips: int
    keys: int
    resident: int

    @classmethod
    def of(cls, gpu: Gpu, heads: int, queries: int, depth: int) -> "AttentionPlan":
        """Returns a plan that leaves few warps idle, for `heads` heads in the whole batch."""
        keys = 64 if depth <= 64 else 32
        if not gpu.chip.has_async_copies:  # Only other blocks hide a block's loads, so three must fit shared memory.
            keys //= 2
        if depth <= 64 and queries >= MIN_LONG_QUERIES and heads * queries >= 256 * gpu.chip.multiprocessors:
            return cls(MAX_WARPS, 2, keys, 2)
        strips = ceil_div(queries, 16)
        warps = ceil_div(strips, ceil_div(strips, MAX_WARPS))
        return cls(warps, 1, keys, (16 if depth <= 64 else 12) // warps)


def attention(
    qkv: Sequence[Heads], bias: Buffer | None, out: Buffer, sequences: int, scale: float, epilogue: Epilogue = PLAIN
) -> list[Launch]:
    """Computes softmax(scale * Q K^T + bias) V for each head of each of the `sequences` in the batch.

    `bias` is float32 and (1, matrices, queries, keys). Its matrices repeat over the heads of all sequences.
    """
    (q, k, v), gpu = qkv, out.device
    heads, queries, keys = out.shape[3] // v.depth, pixels_of(out) // sequences, pixels_of(k.buffer) // sequences
    epilogue.check("attention", out)
    for part, tokens in zip(qkv, (queries, keys, keys), strict=True):
        check_images("attention", part.buffer, dtype=q.buffer.dtype)
        if pixels_of(part.buffer) != sequences * tokens or part.start + heads * part.depth > part.buffer.shape[3]:
            raise ShapeError(f"attention: {part.buffer} does not hold {heads} heads of {sequences} x {tokens} tokens")
    if gpu.is_gpu and any(part.start % HEAD_ALIGNMENT or part.depth % HEAD_ALIGNMENT for part in qkv):
        return _with_aligned_heads(qkv, bias, out, sequences, scale, epilogue)

    constants: dict[str, Constant] = {"HEADS": heads, "QUERIES": queries, "KEYS": keys, "SCORE_SCALE": float(scale)}
    constants |= {"DEPTH": q.depth, "V_DEPTH": v.depth}
    constants |= {"BIASES": bias.shape[1] if bias else 0, "BIAS_PITCH": bias.pitch if bias else 0}
    for name, part in zip("QKV", qkv, strict=True):
        constants |= {f"{name}_START": part.start, f"{name}_PITCH": part.buffer.pitch}
    buffers, blocks = [q.buffer, k.buffer, v.buffer, bias], sequences * heads * ceil_div(queries, TILE)
    if not isinstance(gpu, Gpu):
        launch = image_launch("attention", buffers, out, epilogue, constants)
    else:
        name, grid, threads = "attention", (blocks, ceil_div(v.depth, TILE)), TILE_THREADS
        dtype, depth = q.buffer.dtype, max(q.depth, v.depth)
        if dtype.itemsize == 2 and has_tensor_cores(gpu, dtype) and depth <= MAX_MMA_DEPTH:
            plan = AttentionPlan.of(gpu, sequences * heads, queries, depth)
            constants |= dict(zip(("WARPS", "STRIPS", "TILE", "RESIDENT_BLOCKS"), plan, strict=True))
            blocks = sequences * heads * ceil_div(queries, 16 * plan.strips * plan.warps)
            name, grid, threads = "attention_mma", (blocks, 1), 32 * plan.warps
        kernel = specialize(name, In=dtype, **constants, **epilogue.constants(out))
        launch = KernelLaunch(kernel, grid, threads, (*buffers, epilogue.argument(out)), [out])
    launch.flops = 2 * sequences * heads * queries * keys * (q.depth + v.depth)
    return [launch]


def _with_aligned_heads(
    qkv: Sequence[Heads], bias: Buffer | None, out: Buffer, sequences: int, scale: float, epilogue: Epilogue
) -> list[Launch]:
    """Pads each head with zeros, because the kernels move whole vectors, and removes them from the result."""
    heads, launches, aligned = out.shape[3] // qkv[2].depth, [], []
    for x, start, depth in qkv:
        channels = start + np.arange(heads * depth).reshape(heads, depth)
        channels = np.pad(channels, [(0, 0), (0, -depth % HEAD_ALIGNMENT)], constant_values=-1)
        aligned.append(Heads(images(x.device, (*x.shape[:3], channels.size), x.dtype), 0, channels.shape[1]))
        launches += gather(x, aligned[-1].buffer, [channels.ravel(), *map(np.arange, x.shape[1:3])])
    padded = images(out.device, (*out.shape[:3], channels.size), out.dtype)
    launches += attention(aligned, bias, padded, sequences, scale)
    return launches + gather(padded, out, [np.flatnonzero(channels >= 0), *map(np.arange, out.shape[1:3])], epilogue)
