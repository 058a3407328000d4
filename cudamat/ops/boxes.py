"""Makes each step's targets for a localizer, from boxes kept on the device."""

from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.batches import Source
from cudamat.ops.images import THREADS, ceil_div, check_images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class Sight(NamedTuple):
    """Along one axis, position i sees `size` pixels of the crop from start + i * stride on."""

    start: float = 0.0
    stride: float = 1.0
    size: float = 1.0


class FieldsOfView(NamedTuple):
    """`unit` is the length, in pixels, in which targets are measured."""

    rows: int
    columns: int
    y: Sight
    x: Sight
    unit: float


def box_targets(source: Source, fields: FieldsOfView, out: Buffer) -> list[Launch]:
    """For each position: the first box with the largest share in view, from the field's top left corner; or zeros.

    A row of `source` has xmin, ymin, xmax and ymax of each box, in the stored image that its cropping and key cut.
    Empty boxes do not count. `out` is flat, with a plane of positions for each of the four.
    """
    cases, positions, boxes = source.order.shape[1], fields.rows * fields.columns, source.rows
    check_images("boxes", out, (cases, 1, 1, 4 * positions), FLOAT32)
    if boxes.dtype is not FLOAT32 or boxes.shape[1] % 4:
        raise ShapeError(f"boxes: {boxes} does not have four floats for each")
    if not out.device.is_gpu:
        return [HostLaunch(loops.box_targets, (source, fields, out), [out])]
    sights = {
        f"{axis}_{name}".upper(): float(value)
        for axis in "yx"
        for name, value in getattr(fields, axis)._asdict().items()
    }
    sizes = {"ROWS": fields.rows, "COLUMNS": fields.columns, "BOXES": boxes.shape[1] // 4, "PITCH": out.pitch}
    kernel = specialise("box_targets", UNIT=float(fields.unit), **sizes, **sights, **source.constants())
    arguments = boxes, source.order, source.order.shape[0], source.step, source.key, out
    return [KernelLaunch(kernel, ceil_div(cases * positions, THREADS), THREADS, arguments, [out])]
