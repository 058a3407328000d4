"""Builds each step's targets for a localizer, from bounding boxes that are stored on the device."""

from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.batches import Source
from cudamat.ops.images import THREADS, ceil_div, check_images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class ReceptiveField(NamedTuple):
    """Describes receptive fields on one axis: position i covers `size` pixels of the crop from start + i * stride."""

    start: float = 0.0
    stride: float = 1.0
    size: float = 1.0


class ReceptiveFields(NamedTuple):
    """Describes the receptive fields of a grid of positions. Targets are measured in units of `unit` pixels."""

    rows: int
    columns: int
    y: ReceptiveField
    x: ReceptiveField
    unit: float


def box_targets(source: Source, fields: ReceptiveFields, out: Buffer) -> list[Launch]:
    """Writes for each position the first box with the largest fraction inside its receptive field, or zeros.

    Coordinates are relative to the field's top left corner. A row of `source` has xmin, ymin, xmax and ymax of each
    box, in the stored image, before the crop that the source's `cropping` and `key` choose. Empty boxes are ignored.
    `out` is flat, with a plane of positions for each of the four coordinates.
    """
    samples, positions, boxes = source.order.shape[1], fields.rows * fields.columns, source.rows
    check_images("boxes", out, (samples, 1, 1, 4 * positions), FLOAT32)
    if boxes.dtype is not FLOAT32 or boxes.shape[1] % 4:
        raise ShapeError(f"boxes: {boxes} does not have four floats for each box")
    if not out.device.is_gpu:
        return [HostLaunch(loops.box_targets, (source, fields, out), [out])]
    axes = {
        f"{axis}_{name}".upper(): float(value)
        for axis in "yx"
        for name, value in getattr(fields, axis)._asdict().items()
    }
    sizes = {"ROWS": fields.rows, "COLUMNS": fields.columns, "BOXES": boxes.shape[1] // 4, "PITCH": out.pitch}
    kernel = specialize("box_targets", UNIT=float(fields.unit), **sizes, **axes, **source.constants())
    arguments = boxes, source.order, source.order.shape[0], source.step, source.key, out
    return [KernelLaunch(kernel, ceil_div(samples * positions, THREADS), THREADS, arguments, [out])]
