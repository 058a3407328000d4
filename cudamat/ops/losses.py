"""Implements softmax, losses and metrics over a whole sample, whose units are in data files' [channel][y][x] order."""

import math
from enum import IntEnum
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.images import ceil_div, check_images
from cudamat.runtime.dtypes import FLOAT32, FLOAT64
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class Loss(IntEnum):
    """Lists the functions that serve as a loss or as a metric. The classification ones have no gradient."""

    NONE = -1
    SQUARED_ERROR = 0
    LINEAR_ERROR = 1
    CROSS_ENTROPY_MULTINOMIAL = 2
    CROSS_ENTROPY_BINARY = 3
    CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED = 4
    CLASSIFICATION_MULTINOMIAL = 5
    CLASSIFICATION_BINARY = 6
    HINGE_LINEAR = 7
    HINGE_QUADRATIC = 8
    MEAN_IOU = 100  # Only `pixel_loss.score_pixels` computes it.


CROSS_ENTROPIES = (
    Loss.CROSS_ENTROPY_MULTINOMIAL,
    Loss.CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED,
    Loss.CROSS_ENTROPY_BINARY,
)
HINGES = (Loss.HINGE_LINEAR, Loss.HINGE_QUADRATIC)
TOTALS = 4
# On a GPU, blocks share a large sample whose units are independent, such as a segmentation mask.
PART_UNITS, MAX_PARTS = 4096, 1024


class Scoring(NamedTuple):
    """Holds the settings of a loss and a metric.

    A `labeled` sample has one target, which is its class index. Any other sample has a target for each unit.
    Cross-entropy spreads the fraction `smoothing` of a label over all classes. Accuracy accepts the `top_k` most likely
    classes, and ties go to the lower index. A hinge loss wants the label's input to exceed every other by `margin`.
    """

    softmax: bool
    labeled: bool = False
    loss: Loss = Loss.NONE
    metric: Loss = Loss.NONE
    gradient_scale: float = 1.0
    smoothing: float = 0.0
    top_k: int = 1
    margin: float = 1.0


def softmax(x: Buffer, y: Buffer) -> list[Launch]:
    check_images("softmax", y, x.shape, x.dtype)
    return _launches(x, None, y, None, None, Scoring(softmax=True))


def score(
    x: Buffer,
    targets: Buffer,
    totals: Buffer,
    scoring: Scoring,
    gradient: Buffer | None = None,
    weights: Buffer | None = None,
    mix: Buffer | None = None,
    loss_scale: Buffer | None = None,
) -> list[Launch]:
    """Writes the gradient, and adds to each sample's `totals`: its loss, its metric, 1 if that loss is finite, and 1.

    A sample with a negative label has no gradient, and adds only to the third total. `x` is the softmax's input if
    there is a softmax, and otherwise the layer's output. `targets` is (samples, 1, 1, width).

    `weights` has a value for each unit or for each channel. It multiplies the target's term of a cross-entropy, which
    for the binary one is the positive term. With the `mix` of `augmentation.draw_mix`, the targets are blended as the
    samples were, and accuracy counts the label with the larger fraction. The float32 `loss_scale` multiplies only
    the gradient.
    """
    check_images("loss", targets, (x.shape[0], 1, 1, 1 if scoring.labeled else math.prod(x.shape[1:])), FLOAT32)
    if totals.shape != (x.shape[0], TOTALS) or totals.dtype is not FLOAT64:
        raise ShapeError(f"loss: expected totals of float64[{x.shape[0]}, {TOTALS}], but got {totals}")
    ranks = {scoring.loss, scoring.metric} & {Loss.CLASSIFICATION_MULTINOMIAL, *HINGES} or scoring.top_k != 1
    if ranks and not scoring.labeled:
        raise ShapeError("loss: accuracy, top_k and hinges need class labels")
    if scoring.smoothing and not (scoring.softmax and scoring.labeled):
        raise ShapeError("loss: smoothing needs a softmax and class labels")
    if weights and (scoring.loss not in CROSS_ENTROPIES or weights.length not in (x.shape[3], math.prod(x.shape[1:]))):
        raise ShapeError(f"loss: the weights {weights} do not fit {scoring.loss.name} on {x}")
    if mix and {scoring.loss, scoring.metric} & {*HINGES}:
        raise ShapeError("loss: hinges cannot be mixed")
    if gradient:
        check_images("loss", gradient, x.shape)
    return _launches(x, targets, None, gradient, totals, scoring, weights, mix, loss_scale)


def _launches(
    x: Buffer,
    targets: Buffer | None,
    y: Buffer | None,
    gradient: Buffer | None,
    totals: Buffer | None,
    scoring: Scoring,
    weights: Buffer | None = None,
    mix: Buffer | None = None,
    loss_scale: Buffer | None = None,
) -> list[Launch]:
    check_images("loss", x)
    buffers, writes = (x, targets, y, gradient, totals), (y, gradient, totals)
    if not x.device.is_gpu:
        return [HostLaunch(loops.score, (*buffers, scoring, weights, mix, loss_scale), writes)]
    units = math.prod(x.shape[1:])
    count = 1 if scoring.softmax or scoring.labeled else min(ceil_div(units, PART_UNITS), MAX_PARTS)
    threads = 32 if units <= 128 else 256 if units <= PART_UNITS * count else 1024
    kernel = specialize(
        "loss",
        In=x.dtype,
        Gradient=(gradient or x).dtype,
        PIXELS=x.shape[1] * x.shape[2],
        CHANNELS=x.shape[3],
        PITCH=x.pitch,
        TARGET_PITCH=targets.pitch if targets else 0,
        THREADS=threads,
        PARTS=count,
        HAS_OUTPUT=y is not None,
        HAS_GRADIENT=gradient is not None,
        SOFTMAX=scoring.softmax,
        LABELED=scoring.labeled,
        LOSS=scoring.loss,
        METRIC=scoring.metric,
        GRADIENT_SCALE=float(scoring.gradient_scale),
        SMOOTHING=float(scoring.smoothing),
        TOP_K=scoring.top_k,
        MARGIN=float(scoring.margin),
        WEIGHTS=weights.length if weights else 0,
        MIXED=mix is not None,
        HAS_LOSS_SCALE=loss_scale is not None,
    )
    if count == 1:
        return [KernelLaunch(kernel, x.shape[0], threads, (*buffers, None, weights, mix, loss_scale), writes)]
    parts = x.device.temporary((x.shape[0], count, 3), FLOAT32)
    summing = specialize("loss_totals", PARTS=count, LOSS=scoring.loss, METRIC=scoring.metric, THREADS=32)
    return [
        KernelLaunch(
            kernel, (x.shape[0], count), threads, (*buffers, parts, weights, mix, loss_scale), (gradient, parts)
        ),
        KernelLaunch(summing, x.shape[0], 32, (parts, totals), [totals]),
    ]
