"""Defines the views of an image: its center crop, or the ten crops of test-time augmentation.

The ten are the center crop, the four corner crops, and then the mirror images of those five in the same order. This
module imports almost nothing, because the decoding workers load it.

The views of a data config's `multiplicity` are cropped on the device instead: see `Cropping` in cudamat.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Size = tuple[int, int]  # width first, as in Pillow

# Each corner is (is at the right, is at the bottom). Both orders are visible to users, so neither can change.
ROW_MAJOR = (0, 0), (1, 0), (0, 1), (1, 1)  # the order of `ten_crop`, as in torchvision
CLOCKWISE = (0, 0), (1, 0), (1, 1), (0, 1)  # the order of `avg10_full_image`, as in Toronto ConvNet


class View(NamedTuple):
    """Holds the left and top `offset` of a crop in its image, and whether the crop is then mirrored."""

    offset: Size
    is_mirrored: bool


def view_count(ten_crop: bool) -> int:
    return 10 if ten_crop else 1


def views_of(
    image: Size,
    crop: Size,
    ten_crop: bool,
    corners: Sequence[Size] = ROW_MAJOR,
    rounding: Callable[[float], int] = math.floor,
) -> list[View]:
    """Returns the views in order. `rounding` places the center crop if the margin is an odd number of pixels."""
    x, y = image[0] - crop[0], image[1] - crop[1]
    offsets = [(rounding(x / 2), rounding(y / 2)), *((x * right, y * bottom) for right, bottom in corners)]
    return [View(offset, is_mirrored) for is_mirrored in (False, True) for offset in offsets][: view_count(ten_crop)]
