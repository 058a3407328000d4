"""The original's resizing: half-pixel centres, no antialiasing, and x then y, each rounded to bytes."""

import numpy as np

from convnet.data.images.views import Size


def resized(pixels: np.ndarray, size: Size, corner: Size = (0, 0), part: Size | None = None) -> np.ndarray:
    """Bytes ordered [y][x][band]. Only the `part` of the result that starts at `corner` is worked out."""
    across, down = part or size
    left, right, x_shares = _taps(pixels.shape[1], size[0], corner[0], across)
    above, below, y_shares = _taps(pixels.shape[0], size[1], corner[1], down)
    rows, places = np.unique([above, below], return_inverse=True)
    above, below = places.reshape(2, -1)
    # Whole lines are far quicker to pick than pixels, so each pass has its axis first.
    columns = _turned(pixels[rows, left[0] : right[-1] + 1])
    lines = _turned(_blended(columns, left - left[0], right - left[0], x_shares, 2 * size[0]))
    return _blended(lines, above, below, y_shares, 2 * size[1])


def covering(source: Size, box: Size) -> Size:
    """The size that just covers `box` with the shape of `source`. The longer side is rounded down."""
    return max(box[0], source[0] * box[1] // source[1]), max(box[1], source[1] * box[0] // source[0])


def _taps(source: int, size: int, first: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two neighbours of each pixel, and the second's share of 2 * size. Integers round ties alike everywhere."""
    centres = (2 * np.arange(first, first + count) + 1) * source - size
    before, shares = np.divmod(np.clip(centres, 0, 2 * size * (source - 1)), 2 * size)
    return before, np.minimum(before + 1, source - 1), shares


def _turned(pixels: np.ndarray) -> np.ndarray:
    whole_pixels = pixels.view(f"V{pixels.shape[2]}")
    return np.ascontiguousarray(whole_pixels.swapaxes(0, 1)).view(np.uint8)


def _blended(lines: np.ndarray, first: np.ndarray, second: np.ndarray, shares: np.ndarray, whole: int) -> np.ndarray:
    if not shares.any():
        return lines[first]
    shares = shares.astype(np.min_scalar_type(256 * whole))[:, None, None]
    sums = lines[first] * (whole - shares)
    sums += lines[second] * shares
    sums += whole // 2
    sums //= whole
    return sums.astype(np.uint8)
