"""Layers that only move values about, for which we have no edge type: slices, and filters of constants."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convnet.formats.draft import Draft
from convnet.formats.pbtxt.freezing import FIXED
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError

MAX_CONSTANTS = 1 << 26  # in the whole network


class DryRun(Draft):
    """A draft that only finds the shapes. Its arrays are placeholders that occupy no memory."""

    def affine(self, name: str, source: str, scale: np.ndarray | float, shift: np.ndarray | float) -> str:
        return super().affine(name, source, 0, 0)


def computed(draft: Draft, shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns the result of `compute`, broadcast to `shape`; or, in a dry run, a placeholder of that shape."""
    check_constants(math.prod(shape))
    return np.broadcast_to(np.float32(0) if isinstance(draft, DryRun) else compute(), shape)


def check_constants(count: int) -> None:
    if count > MAX_CONSTANTS:
        raise ConvnetError(
            f"scaling and rearranging maps this large would take {count:,} constants, and {MAX_CONSTANTS:,} is the "
            "limit; use a smaller input, or layers of equal shapes."
        )


def local(draft: Draft, name: str, x: str, filters: np.ndarray, bias: np.ndarray | None, **fields: Any) -> str:
    """`filters` is (rows, columns, filters, channels, height, width), and `bias` (filters, rows, columns)."""
    _, _, count, _, height, width = filters.shape
    fields |= {"edge_type": "LOCAL", "kernel_size_x": width if width != height else None}
    name = draft.layer("conv", name, x, count, height, has_no_bias=bias is None or None, **fields)
    draft.arrays[f"{x}:{name}:weight"] = filters.transpose(2, 4, 5, 0, 1, 3).reshape(count, height, width, -1)
    if bias is not None:
        draft.arrays[f"{x}:{name}:bias"] = bias.transpose(1, 2, 0)[None]
    return name


def pick(draft: Draft, name: str, x: str, rows: range, columns: range) -> str:
    """Those pixels. Both ranges have the same step."""
    height, width, _ = draft.shapes[x]
    if (rows, columns) == (range(0, height, rows.step), range(0, width, rows.step)):
        return x if rows.step == 1 else draft.layer("max_pool", name, x, 1, stride=rows.step)
    fields = {"stride": rows.step}
    for axis, end, kept, extent in (("y", "bottom", rows, height), ("x", "right", columns, width)):
        # The middle tap reads; the others only keep the window away from the borders.
        before, after = kept[0], extent - 1 - kept[-1]
        gap = max(before, after, 1)
        fields |= {f"dilation_{axis}": gap, f"padding_{axis}": gap - before, f"padding_{end}": gap - after}
    return _constant_depthwise(draft, name, x, np.diag([0, 1, 0]), **fields)


def spread(draft: Draft, name: str, x: str, height: int, width: int, step: int) -> str:
    """A larger map of zeros, with pixel (y, x) at (step * y, step * x)."""
    rows, columns, _ = draft.shapes[x]
    if step == 1:
        fields = {"padding_bottom": height - rows, "padding_right": width - columns}
        return _constant_depthwise(draft, name, x, np.ones((1, 1)), **fields)
    shape = height, columns, height - rows + 1, 1
    taps = computed(draft, shape, lambda: _spreading(rows, height, step)[:, None, :, None])
    x = _constant_local(draft, f"{name}_rows", x, taps, padding_y=height - rows)
    shape = height, width, 1, width - columns + 1
    taps = computed(draft, shape, lambda: _spreading(columns, width, step)[None, :, None, :])
    return _constant_local(draft, name, x, taps, padding_x=width - columns)


def scale_part(draft: Draft, name: str, x: str, factor: float, part: Shape, step: int) -> str:
    """Multiplies the first channels of the pixels that `spread` would fill from a map of the shape `part`."""
    height, width, channels = draft.shapes[x]
    factors = computed(draft, (channels,), lambda: np.where(np.arange(channels) < part.channels, factor, 1))
    if part[:2] == (height, width):
        return draft.affine(name, x, factors, 0)

    def matrices() -> np.ndarray:
        result = np.tile(np.eye(channels, dtype=np.float32), (height, width, 1, 1))
        result[: step * part.height : step, : step * part.width : step] = np.diag(factors)
        return result

    filters = computed(draft, (height, width, channels, channels), matrices)[..., None, None]
    return local(draft, name, x, filters, None, weight_optimizer=FIXED)


def flatten(draft: Draft, name: str, x: str) -> str:
    """Moves all values into one pixel, ordered [channel][y][x]."""
    height, width, _ = draft.shapes[x]
    for stage, size, window in ((f"{name}_rows", height, (height, 1)), (name, width, (1, width))):
        if size > 1:
            channels = draft.shapes[x].channels
            identities = computed(draft, (channels, size, size), functools.partial(np.eye, size, dtype=np.float32))
            filters = identities.reshape(channels * size, 1, *window)
            x = draft.conv(stage, x, filters, None, weight_optimizer=FIXED, groups=channels)
    return x


def reverse_channels(draft: Draft, name: str, x: str) -> str:
    count = draft.shapes[x].channels
    reversal = computed(draft, (count, count), lambda: np.eye(count, dtype=np.float32)[::-1])
    return draft.conv(name, x, reversal[..., None, None], None, weight_optimizer=FIXED)


def divide(draft: Draft, name: str, x: str, sizes: Sequence[int]) -> tuple[str, list[str]]:
    """A layer with slices of so many channels from the first on, and their names."""
    names = [f"{place:0{len(str(len(sizes) - 1))}}" for place in range(len(sizes))]
    slices = [{"name": part, "num_channels": size} for part, size in zip(names, sizes, strict=True)]
    rest = draft.shapes[x].channels - sum(sizes)
    return draft.layer("add", name, [x], layer_slice=slices, num_channels=rest or None), names


def _spreading(count: int, extent: int, step: int) -> np.ndarray:
    """For each result, the taps of a window that ends at the pixel of its own number."""
    taps, sources = np.zeros((extent, extent - count + 1), np.float32), np.arange(count)
    taps[step * sources, extent - count - (step - 1) * sources] = 1
    return taps


def _constant_depthwise(draft: Draft, name: str, x: str, taps: np.ndarray, **fields: Any) -> str:
    """`taps` is (height, width), and serves every channel."""
    filters = np.broadcast_to(taps, (channels := draft.shapes[x].channels, 1, *taps.shape))
    return draft.conv(name, x, filters, None, weight_optimizer=FIXED, groups=channels, **fields)


def _constant_local(draft: Draft, name: str, x: str, taps: np.ndarray, **fields: Any) -> str:
    """`taps` is (rows, columns, height, width), and serves every channel."""
    channels = draft.shapes[x].channels
    shape = *taps.shape[:2], channels, channels, *taps.shape[2:]
    filters = computed(draft, shape, lambda: np.einsum("yxrs,fc->yxfcrs", taps, np.eye(channels, dtype=np.float32)))
    return local(draft, name, x, filters, None, weight_optimizer=FIXED, **fields)
