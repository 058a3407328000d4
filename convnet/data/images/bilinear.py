"""Resizes as Toronto ConvNet does: half-pixel centers, no antialiasing, and x then y, each rounded to bytes."""

import numpy as np

from convnet.data.images.views import Size


def resized(pixels: np.ndarray, size: Size, corner: Size = (0, 0), part: Size | None = None) -> np.ndarray:
    """Resizes bytes ordered [y][x][band]. Only the `part` of the result that starts at `corner` is computed."""
    width, height = part or size
    left, right, x_weights = _taps(pixels.shape[1], size[0], corner[0], width)
    above, below, y_weights = _taps(pixels.shape[0], size[1], corner[1], height)
    rows, inverse = np.unique([above, below], return_inverse=True)
    above, below = inverse.reshape(2, -1)
    # Indexing whole lines is far faster than indexing pixels, so each pass has its axis first.
    columns = _transposed(pixels[rows, left[0] : right[-1] + 1])
    lines = _transposed(_blended(columns, left - left[0], right - left[0], x_weights, 2 * size[0]))
    return _blended(lines, above, below, y_weights, 2 * size[1])


def covering(source: Size, box: Size) -> Size:
    """Returns the smallest size with the aspect ratio of `source` that covers `box`. The long side is rounded down."""
    return max(box[0], source[0] * box[1] // source[1]), max(box[1], source[1] * box[0] // source[0])


def _taps(source: int, size: int, first: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the two source pixels of each output pixel, and the second's weight out of 2 * size.

    The arithmetic is in integers, so ties round the same way on every machine.
    """
    centers = (2 * np.arange(first, first + count) + 1) * source - size
    before, weights = np.divmod(np.clip(centers, 0, 2 * size * (source - 1)), 2 * size)
    return before, np.minimum(before + 1, source - 1), weights


def _transposed(pixels: np.ndarray) -> np.ndarray:
    whole_pixels = pixels.view(f"V{pixels.shape[2]}")
    return np.ascontiguousarray(whole_pixels.swapaxes(0, 1)).view(np.uint8)


def _blended(lines: np.ndarray, first: np.ndarray, second: np.ndarray, weights: np.ndarray, total: int) -> np.ndarray:
    if not weights.any():
        return lines[first]
    weights = weights.astype(np.min_scalar_type(256 * total))[:, None, None]
    sums = lines[first] * (total - weights)
    sums += lines[second] * weights
    sums += total // 2
    sums //= total
    return sums.astype(np.uint8)
