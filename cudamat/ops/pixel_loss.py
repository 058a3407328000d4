"""Implements the loss and the metrics of semantic segmentation, where each pixel has a softmax and a class index."""

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN
from cudamat.ops.images import THREADS, ceil_div, check_images
from cudamat.ops.losses import TOTALS, Loss, Scoring
from cudamat.runtime.dtypes import FLOAT32, FLOAT64
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

IGNORED = 255  # the label of a pixel that has no class
MAX_CLASSES = IGNORED
LANE_CHANNELS = 16  # A thread keeps up to this many of a pixel's logits.
# With this many parts, even the largest sample's parts have under 2^24 pixels, which float32 counts exactly.
PART_PIXELS, MAX_PARTS = 1024, 256


def totals_width(scoring: Scoring, classes: int) -> int:
    """Returns how many totals a sample has."""
    return TOTALS + 2 * classes * (scoring.metric is Loss.MEAN_IOU)


def score_pixels(
    x: Buffer,
    targets: Buffer,
    totals: Buffer,
    scoring: Scoring,
    gradient: Buffer | None = None,
    class_weights: Buffer | None = None,
    loss_scale: Buffer | None = None,
) -> list[Launch]:
    """Writes the gradient of the logits `x`, and adds to each sample's `totals`.

    `targets` is (samples, 1, 1, pixels). A pixel whose target is not a class has no gradient and is not counted. The
    totals are the sum of the cross-entropies, the correct pixels, 1 if that sum is finite, and the counted pixels. For
    MEAN_IOU, each class's intersection follows them, and then each class's union. `class_weights` multiply each class's
    term of the smoothed cross-entropy. The gradient is that of the sum, times the scoring's `gradient_scale` and
    the float32 `loss_scale`.
    """
    check_images("pixel loss", x)
    samples, height, width, classes = x.shape
    pixels, columns = height * width, totals_width(scoring, classes)
    check_images("pixel loss", targets, (samples, 1, 1, pixels), FLOAT32)
    if gradient:
        check_images("pixel loss", gradient, x.shape)
    if classes > MAX_CLASSES:
        raise ShapeError(f"pixel loss: {x} has over {MAX_CLASSES} classes")
    if totals.shape != (samples, columns) or totals.dtype is not FLOAT64:
        raise ShapeError(f"pixel loss: expected totals of float64[{samples}, {columns}], but got {totals}")
    if class_weights and (class_weights.length, class_weights.dtype) != (classes, FLOAT32):
        raise ShapeError(f"pixel loss: expected class weights of float32[{classes}], but got {class_weights}")
    count = min(ceil_div(pixels, PART_PIXELS), MAX_PARTS)
    parts, layout = x.device.temporary((samples, count, columns), FLOAT32), {"PARTS": count, "COLUMNS": columns}
    constants = {"GRADIENT_SCALE": float(scoring.gradient_scale), "SMOOTHING": float(scoring.smoothing), **layout}
    buffers = targets, class_weights, loss_scale, gradient, parts
    if not x.device.is_gpu:
        loop = loops.RegisteredLoop("pixel_loss", constants)
        return [HostLaunch(loop, ((*buffers, totals), x, PLAIN), (gradient, parts, totals))]
    kernel = specialize(
        "pixel_loss",
        In=x.dtype,
        Gradient=(gradient or x).dtype,
        PIXELS=pixels,
        CLASSES=classes,
        PITCH=x.pitch,
        TARGET_PITCH=targets.pitch,
        LANES=1 << (ceil_div(x.pitch, LANE_CHANNELS) - 1).bit_length(),
        THREADS=THREADS,
        HAS_GRADIENT=gradient is not None,
        WEIGHTED=class_weights is not None,
        HAS_LOSS_SCALE=loss_scale is not None,
        **constants,
    )
    return [
        KernelLaunch(kernel, (samples, count), THREADS, (x, *buffers), (gradient, parts)),
        KernelLaunch(specialize("pixel_loss_totals", **layout), samples, columns, (parts, totals), [totals]),
    ]
