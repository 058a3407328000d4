"""Compiles the kernel library for each architecture named (default: all that NVRTC can), with no GPU or cache.

A kernel is compiled with the constants of real launches. They come from the examples in this script or, for a kernel
that has none, from its tests in `tests/ops/test_KERNEL*.py`. So only a kernel that is planned differently for different
GPUs needs an example here.
"""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from convnet.data.images.device_jpeg.worker import KERNELS as JPEG_KERNELS
from cudamat.cpu import loops
from cudamat.ops import (
    adder,
    augmentation,
    batch_norm,
    batches,
    boxes,
    conv,
    conv_batch_norm,
    elementwise_batch,
    local,
    local_norm,
    losses,
    matrices,
    norm,
    pool,
    rearrange,
    recurrent,
    routines,
    sums,
)
from cudamat.ops.channels import Piece, assemble
from cudamat.ops.epilogue import (
    Activation,
    ActivationBackward,
    ChannelSums,
    Dropout,
    Epilogue,
    pointwise,
    relu_mask_for,
)
from cudamat.ops.gradient_norms import Norms
from cudamat.ops.images import Window, images
from cudamat.ops.loss_scale import LossScale
from cudamat.ops.matmul import Heads, attention
from cudamat.ops.noise import GaussianDropout, gaussian_dropout
from cudamat.ops.optimizer import Method, Optimizer, Rule, State, Tensor
from cudamat.ops.shared_prior import Prior
from cudamat.ops.target import Target
from cudamat.ops.toronto_layout import TorontoImages
from cudamat.runtime import compiler, devices
from cudamat.runtime.chips import KNOWN_CHIPS, Tier
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from cudamat.runtime.gpu import DescribedGpu
from cudamat.runtime.kernel import Kernel
from cudamat.runtime.launch import KernelLaunch, Launch

SAMPLES, SIDE, CHANNELS = 128, 16, 128
OP_TESTS = Path(__file__).resolve().parents[1] / "tests" / "ops"
NEEDED_TIERS = {
    **dict.fromkeys(("conv_wgmma", "conv_cluster_split_k", "conv_bf16x6", "bf16x6_filters"), Tier.WGMMA),
    **dict.fromkeys(("conv_groups_mma", "conv_groups_mma_weights"), Tier.MMA),
    **dict.fromkeys(("attention_mma", "conv_mma", "conv_halo", "conv_halo_weights"), Tier.MMA),
}


class RecordingGpu(DescribedGpu):
    """Records the kernels of a test's first program, and then ends that test, since nothing can run here."""

    def __init__(self) -> None:
        super().__init__("sm_75")  # What is planned for the oldest architecture compiles for all.
        self.kernels: list[Kernel] = []

    def compile(self, kernels: Iterable[Kernel]) -> dict[Kernel, bytes]:
        self.kernels += kernels
        pytest.skip("its kernels are recorded")

    def copy_out(self, array: np.ndarray, address: int) -> None:
        array[...] = 0


def kernels_from_tests(names: set[str]) -> list[Kernel]:
    """Returns the variants of the named kernels that their tests launch, once for each set of types and flags."""
    gpu, files = RecordingGpu(), sorted({str(path) for name in names for path in OP_TESTS.glob(f"test_{name}*.py")})
    with mock.patch.object(devices, "get_device", return_value=gpu):
        if files and pytest.main([*files, "-m", "gpu", "-qq", "-rfE"]):
            sys.exit("error: the tests could not build their launches.")
    return list({re.sub(r"= -?\d.*", "", k.source): k for k in gpu.kernels if k.name in names}.values())


def convolutions(
    gpu: DescribedGpu, dtype: DType, tf32: bool, channels: int = CHANNELS, groups: int = 1
) -> list[Launch]:
    window, shape = Window((3, 3), (1, 1), (1, 1)), (channels, 3, 3, channels // groups)
    x, y = (images(gpu, (SAMPLES, SIDE, SIDE, channels), dtype) for _ in range(2))
    filters, dw = images(gpu, shape, dtype), images(gpu, shape, FLOAT32)
    bias, one = images(gpu, (1, 1, 1, channels), FLOAT32), (1, SIDE, SIDE, channels)
    return [
        *conv.forward(x.view(one), filters, y.view(one), window, Epilogue(bias=bias), tf32, fixed_filters=True),
        *conv.forward(x, filters, y, window, Epilogue(bias=bias, activation=Activation.RELU), tf32),
        *conv.input_gradient(
            y, filters, x, window, Epilogue(backward=ActivationBackward(Activation.RELU, y), sums=ChannelSums(y)), tf32
        ),
        *conv.weight_gradient(x, y, dw, window, tf32=tf32),
        *conv.bias_gradient(y, bias),
    ]


def batch_norms(gpu: DescribedGpu, dtype: DType) -> list[Launch]:
    x, y = (images(gpu, (SAMPLES, SIDE, SIDE, CHANNELS), dtype) for _ in range(2))
    vector, table, window = images(gpu, (1, 1, 1, CHANNELS), FLOAT32), batch_norm.table_for(x), Window((1, 1))
    argmax_indices, kind = pool.argmax_for(y, window), pool.Kind.FIRST_MAXIMUM
    target = Target(y, SAMPLES * SIDE * SIDE, CHANNELS, Epilogue(sums=ChannelSums(x)))
    return [
        *batch_norm.training_table(x, batch_norm.BatchNorm(vector, vector, vector, vector, 1e-5, 0.9, True), table),
        *batch_norm.backward_table(x, y, table, table, (vector, vector), 1.0),
        *batch_norm.affine(x, table, y, Epilogue(activation=Activation.GELU), x, table, relu_mask=relu_mask_for(y)),
        *pool.forward(x, y, window, kind, argmax_indices, table=table),
        *pool.gradient_sums(y, x, window, argmax_indices)[0],
        *pool.backward(y, x, window, kind, x, None, argmax_indices, table=table),
        *sums.reduce_partials_with_sums(target.in_parts(2).out, 2, target)[0],
    ]


def joint_gradients(gpu: DescribedGpu) -> list[Launch]:
    x, dy = (images(gpu, (SAMPLES, SIDE, SIDE, CHANNELS), BFLOAT16) for _ in range(2))
    filters, dw = (images(gpu, (CHANNELS, 1, 1, CHANNELS), dtype) for dtype in (BFLOAT16, FLOAT32))
    vector, factors = images(gpu, (1, 1, 1, CHANNELS), FLOAT32), conv_batch_norm.Factors.like(filters)
    gradients = conv_batch_norm.Gradients(dw, vector, vector)
    return conv_batch_norm.parameter_gradients(x, filters, dy, batch_norm.table_for(dy), gradients, factors)


def stems(gpu: DescribedGpu) -> list[Launch]:
    shapes = (SAMPLES, 8 * SIDE, 8 * SIDE, 3), (64, 7, 7, 3), (SAMPLES, 4 * SIDE, 4 * SIDE, 64)
    x, filters, y = (images(gpu, shape, BFLOAT16) for shape in shapes)
    return conv.forward(x, filters, y, Window((7, 7), (2, 2), (3, 3)))


def adders(gpu: DescribedGpu, dtype: DType) -> list[Launch]:
    x, y, window = *(images(gpu, (2, SIDE, SIDE, 8), dtype) for _ in range(2)), Window((3, 3), (1, 1), (1, 1))
    filters = images(gpu, (8, 3, 3, 8), FLOAT32)
    return [
        *adder.forward(x, filters, y, window),
        *adder.input_gradient(x, y, filters, x, window),
        *adder.weight_gradient(x, y, filters, filters, window),
    ]


def attentions(gpu: DescribedGpu, dtype: DType) -> list[Launch]:
    x, y = (images(gpu, (SAMPLES, SIDE, SIDE, parts * CHANNELS), dtype) for parts in (3, 1))
    return attention([Heads(x, part * CHANNELS, CHANNELS // 2) for part in range(3)], None, y, SAMPLES, 0.1)


def sequences(gpu: DescribedGpu, dtype: DType, cell: recurrent.Cell) -> list[Launch]:
    steps, hidden = 4, 32
    gates, lengths = cell.gates * hidden, images(gpu, (SAMPLES, 1, 1, 1), FLOAT32)
    y, first, second = (images(gpu, (SAMPLES * steps, 1, 1, channels), dtype) for channels in (hidden, gates, gates))
    state, weights = (images(gpu, (rows, 1, 1, hidden), dtype) for rows in (SAMPLES, gates))
    states = recurrent.States(state, state if cell is recurrent.Cell.LSTM else None)
    recurrence, trace = recurrent.Recurrence(cell, steps, lengths=lengths), recurrent.SavedStates.like(y, cell, True)
    return [
        *batches.one_hot(images(gpu, (SAMPLES, 1, 1, steps), FLOAT32), y),
        *recurrent.forward(recurrence, first, weights, None, states, y, states, trace),
        *recurrent.backward(
            recurrence, trace, weights, y, states, first, second if cell is recurrent.Cell.GRU else first, states
        ),
    ]


def augmentations(gpu: DescribedGpu) -> list[Launch]:
    step, mix, policies = gpu.zeros((1,), INT64), augmentation.mix_buffer(gpu), augmentation.Policy
    rows, order = gpu.empty((SAMPLES, 3 * SIDE * SIDE), UINT8), gpu.empty((1, SAMPLES), INT32)
    source = batches.Source(rows, order, step, batches.Cropping(3, SIDE, SIDE, SIDE, SIDE))
    settings = augmentation.Augmentation((policies.TRIVIAL_AUGMENT, policies.COLOR_JITTER), jitter=0.4, erasing=0.25)
    scores, labels = (images(gpu, (SAMPLES, 1, 1, width), FLOAT32) for width in (CHANNELS, 1))
    scoring = losses.Scoring(True, True, losses.Loss.CROSS_ENTROPY_MULTINOMIAL, smoothing=0.1)
    totals, weights = gpu.empty((SAMPLES, losses.TOTALS), FLOAT64), gpu.empty((CHANNELS,), FLOAT32)
    return [
        *augmentation.draw_mix(augmentation.Mixing(0.2, 1, 0.5, (SIDE, SIDE)), step, mix),
        *augmentation.gather(source, settings, mix, images(gpu, (SAMPLES, SIDE, SIDE, 3), BFLOAT16)),
        *losses.score(scores, labels, totals, scoring, scores, weights, mix),
    ]


def other_network_ops(gpu: DescribedGpu, dtype: DType) -> list[Launch]:
    x, y = (images(gpu, (SAMPLES, SIDE, SIDE, CHANNELS), dtype) for _ in range(2))
    step, window, settings = gpu.zeros((1,), INT64), Window((3, 3), (1, 1), (1, 1)), norm.ResponseNorm(5, 0.1, 0.75)
    rows, order = gpu.empty((SAMPLES, CHANNELS * SIDE * SIDE), UINT8), gpu.empty((1, SAMPLES), INT32)
    source = batches.Source(rows, order, step, batches.Cropping(CHANNELS, SIDE, SIDE, SIDE, SIDE, True, True))
    scoring = losses.Scoring(True, True, losses.Loss.CROSS_ENTROPY_MULTINOMIAL, losses.Loss.CLASSIFICATION_MULTINOMIAL)
    by_unit = losses.Scoring(False, loss=losses.Loss.SQUARED_ERROR)
    totals = gpu.empty((SAMPLES, losses.TOTALS), FLOAT64)
    state = State(*(gpu.empty((64,), FLOAT32) for _ in range(4)))._replace(rounded=gpu.empty((64,), dtype))
    rules = Rule(Method.RMSPROP, nesterov=True), Rule(Method.LBFGS, lbfgs_memory=3), Rule(l2_decay=0.1, norms=Norms(1))
    tensors = [Tensor(16 * i, 1, 16, rule) for i, rule in enumerate(rules)]
    optimizer = Optimizer(
        state, [*tensors[:2], tensors[2]._replace(prior=Prior(np.arange(16), np.zeros(16), 1, 16, 1))]
    )
    fields, targets = (
        boxes.ReceptiveFields(1, 1, boxes.ReceptiveField(), boxes.ReceptiveField(), 1),
        images(gpu, (SAMPLES, 1, 1, 4), FLOAT32),
    )
    loss_scale = LossScale(gpu)
    loss_scale.protect(gpu.empty((64,), FLOAT32), [(0, 64)], state.rounded)
    halves = [np.arange(extent) // 2 for extent in (CHANNELS, SIDE, SIDE)]
    launches = [
        *batches.gather(source, x),
        *batches.gather(source._replace(noise=gpu.empty((4, 4), FLOAT32), repeats=10), x),
        *boxes.box_targets(source._replace(rows=gpu.empty((SAMPLES, 8), FLOAT32)), fields, targets),
        *rearrange.unstack_frames(x, y, rearrange.Stacking(2, 1)),
        *rearrange.reshape(x, y),
        *rearrange.gather(x, y, halves),
        *rearrange.gather_backward(y, x, halves),
        *rearrange.multiply(x, images(gpu, (1, 1, 1, CHANNELS), FLOAT32), y),
        *gaussian_dropout(x, x, y, GaussianDropout(0.5, 2, 1, step)),
        *batches.count_step(step),
        *pointwise(x, y, Epilogue(activation=Activation.LOGISTIC, dropout=Dropout(0.5, 1, step))),
        *assemble([Piece(x, 3, 5), Piece(None, 0, CHANNELS - 5)], y),
        *local.forward(x, images(gpu, (CHANNELS, 3, 3, SIDE * SIDE * CHANNELS), dtype), y, window),
        *norm.forward(x, y, settings),
        *norm.backward(x, x, y, settings),
        *losses.score(x, images(gpu, (SAMPLES, 1, 1, 1), FLOAT32), totals, scoring, y),
        *losses.score(x, images(gpu, (SAMPLES, 1, 1, x.length // SAMPLES), FLOAT32), totals, by_unit, y),
        *loss_scale.restore(),
        *optimizer.begin_step(),
        *optimizer.finish_step(),
    ]
    for kind in pool.Kind:
        argmax_indices = pool.argmax_for(y, window)
        launches += pool.forward(x, y, window, kind, argmax_indices) + pool.backward(
            y, x, window, kind, x, y, argmax_indices
        )
    return launches


def toronto_copies(gpu: DescribedGpu) -> list[Launch]:
    layout = TorontoImages(SAMPLES, (SIDE, SIDE), 3, (SIDE // 2, SIDE // 2), (2, 2))
    flat, copy = gpu.temporary((3 * SIDE * SIDE * SAMPLES,), FLOAT32), images(gpu, layout.nhwc_shape, FLOAT32)
    return [layout.to_nhwc(flat, copy), layout.from_nhwc(copy, flat, 1, 1)]


def kernels_for(gpu: DescribedGpu) -> Iterator[Kernel]:
    """Yields the kernels of this script's examples."""
    half = BFLOAT16 if BFLOAT16 in gpu.chip.tensor_core_dtypes else FLOAT16
    launches = convolutions(gpu, FLOAT32, tf32=True) + convolutions(gpu, half, tf32=False, channels=16)
    launches += joint_gradients(gpu) + stems(gpu) + augmentations(gpu)
    launches += toronto_copies(gpu)
    for dtype in (FLOAT32, half):
        launches += other_network_ops(gpu, dtype) + batch_norms(gpu, dtype)
        launches += convolutions(gpu, dtype, tf32=False, groups=CHANNELS)
    for dtype, cell in ((FLOAT32, recurrent.Cell.GRU), (BFLOAT16, recurrent.Cell.LSTM)):
        launches += adders(gpu, dtype) + sequences(gpu, dtype, cell)
    for tier, dtype in itertools.product(gpu.chip.tiers, (FLOAT32, BFLOAT16, FLOAT16)):
        gpu.forced_tier = tier
        launches += convolutions(gpu, dtype, tf32=False) + attentions(gpu, dtype)
    yield from (launch.kernel for launch in launches if isinstance(launch, KernelLaunch))
    yield from elementwise_batch.KERNELS
    yield from JPEG_KERNELS
    yield from local_norm.sample_kernels()
    yield from map(routines.kernel, loops.routine_names())
    for name, counts in matrices.CONSTANTS.items():  # Every value of each constant, though not every combination.
        for i in range(max(counts.values())):
            yield matrices.kernel(name, *(i % count for count in counts.values()))


def main(architectures: list[str]) -> None:
    if unknown := set(architectures) - set(KNOWN_CHIPS):
        sys.exit(f"error: unknown architecture {unknown.pop()}; choose from {', '.join(KNOWN_CHIPS)}.")
    print("NVRTC {}.{}".format(*compiler.version()), flush=True)
    supported = [name for name, chip in KNOWN_CHIPS.items() if compiler.supports(chip.capability)]
    library = {path.stem for path in compiler.KERNEL_FOLDER.rglob("*.cu")}
    tested = kernels_from_tests(library - {kernel.name for kernel in kernels_for(DescribedGpu("sm_90a"))})
    for architecture in architectures or supported:
        kernels = {*kernels_for(DescribedGpu(architecture)), *tested}
        expected = library - {
            name for name, tier in NEEDED_TIERS.items() if tier not in KNOWN_CHIPS[architecture].tiers
        }
        if missed := expected - {kernel.name for kernel in kernels}:
            sys.exit(f"error: nothing launches {', '.join(sorted(missed))}; test each in tests/ops/test_KERNEL.py.")
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            built = list(threads.map(compiler.build, kernels, itertools.repeat(architecture)))
        print(f"{architecture}: compiled {len(built)} variants of {len(expected)} kernels", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
