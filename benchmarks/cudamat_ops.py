"""Times CUDAMatrix beside PyTorch and CuPy on one GPU. Prints a JSON line for each measurement.

Times are microseconds for one call among many. `of_copy` is our bandwidth, counting each operand once, over that of
the driver's own copy of 1 GiB.
"""

import argparse
import json
import math
import runpy
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import run
import workloads

import cudamat as cm
from cudamat import cudamat_conv
from cudamat import cudamat_conv_gemm as gemm
from cudamat.matrix.storage import use_device

try:
    import cupy
    import torch
    from cupy_rbm import CupyRbm
except ImportError as error:
    sys.exit(f"error: this needs PyTorch and CuPy, with CUDA ({error}).")

Rows = Iterator[tuple[str, dict[str, float]]]
LARGE = 16384
SCALE, POWER = 1e-3, 0.75  # the response norms' constants


def microseconds(call: Callable[[], object], seconds: float = 0.01) -> float:
    def wait() -> None:
        cm.cuda_sync_threads()
        torch.cuda.synchronize()

    queue = run.repeating(call)
    queue(2)
    return 1e6 * run.median_seconds(queue, wait, seconds)


def times(seconds: float = 0.01, **calls: Callable[[], object]) -> dict[str, float]:
    return {name: microseconds(call, seconds) for name, call in calls.items()}


def random(*shape: int) -> cm.CUDAMatrix:
    return cm.empty(shape).fill_with_randn()


def views(*matrices: cm.CUDAMatrix) -> list[list[Any]]:
    """Returns the matrices as PyTorch tensors and as CuPy arrays, transposed into row-major order."""
    return [[library.from_dlpack(matrix).T for matrix in matrices] for library in (torch, cupy)]


@cache
def copy_bandwidth() -> float:
    """Returns the bytes that the driver's copy reads and writes in a microsecond."""
    source, target = views(random(LARGE, LARGE), random(LARGE, LARGE))[0]
    return 8 * LARGE**2 / microseconds(lambda: target.copy_(source))


def with_copy_fraction(nbytes: int, figures: dict[str, float]) -> dict[str, float]:
    return figures | {"of_copy": nbytes / figures["ours"] / copy_bandwidth()}


def calls() -> Rows:
    a, b, c = (random(128, 128) for _ in range(3))
    shared = a.copy(), b.copy(), c.copy()
    (ta, tb, tc), (ca, cb, cc) = views(*shared)
    peers = {"torch": lambda: torch.add(ta, tb, out=tc), "cupy": lambda: cupy.add(ca, cb, out=cc)}
    yield "add into a target", times(0.1, ours=lambda: a.add(b, c), **peers)
    # Ops on memory that another library can see are never batched.
    yield "add, a launch each", times(0.1, ours=lambda: shared[0].add(shared[1], shared[2]))
    yield "a + b", times(0.1, ours=lambda: a + b, torch=lambda: ta + tb, cupy=lambda: ca + cb)
    yield "dot", times(0.1, ours=lambda: a @ b, torch=lambda: tb @ ta, cupy=lambda: cb @ ca)


def bandwidth() -> Rows:
    yield "copy", {"gb_per_s": copy_bandwidth() / 1e3}
    for shape in [(LARGE, LARGE), (10_001, 20_003), (128, 1 << 21), (1 << 21, 128)]:
        yield from bandwidth_at(*shape)


def bandwidth_at(rows: int, columns: int) -> Rows:
    a, b, c, column, row = *(random(rows, columns) for _ in range(3)), random(rows, 1), random(1, columns)
    transposed = random(columns, rows)
    operands = namedtuple("operands", "a b c column row transposed")
    tensors, arrays = map(operands._make, views(a, b, c, column, row, transposed))
    for name, passes, ours, peers in [
        ("add", 3, lambda: a.add(b, c), lambda lib, v: lib.add(v.a, v.b, out=v.c)),
        ("tanh", 2, lambda: cm.tanh(a, c), lambda lib, v: lib.tanh(v.a, out=v.c)),
        ("add_col_vec", 2, lambda: a.add_col_vec(column, c), lambda lib, v: lib.add(v.a, v.column, out=v.c)),
        ("mult_by_row", 2, lambda: a.mult_by_row(row, c), lambda lib, v: lib.multiply(v.a, v.row, out=v.c)),
        ("sum, axis 0", 1, lambda: a.sum(0), lambda _, v: v.a.sum(1)),
        ("sum, axis 1", 1, lambda: a.sum(1), lambda _, v: v.a.sum(0)),
        ("argmax, axis 0", 1, lambda: a.argmax(0), lambda _, v: v.a.argmax(1)),
        ("transpose", 2, lambda: a.transpose(transposed), lambda _, v: v.transposed.__setitem__(..., v.a.T)),
    ]:
        figures = times(ours=ours, torch=partial(peers, torch, tensors), cupy=partial(peers, cupy, arrays))
        yield f"{name}, {rows}x{columns}", with_copy_fraction(4 * passes * rows * columns, figures)


def chains() -> Rows:
    for shape in [(LARGE, LARGE), (10_001, 20_003), (128, 1 << 21), (4096, 4096)]:
        yield from chains_at(*shape)


def chains_at(rows: int, columns: int) -> Rows:
    """Times chains of five elementwise ops. CuPy gets matrices of its own, because ops on shared ones are not fused."""
    shapes = [(rows, columns)] * 3 + [(rows, 1), (1, columns)]
    ours, theirs = [random(*shape) for shape in shapes], views(*(random(*shape) for shape in shapes))[1]

    def run_ours(chain: Callable[..., object]) -> None:
        result = chain(np, *ours)
        use_device().flush()  # Otherwise consecutive calls would share a pass, and skip all but the last result.
        del result

    def in_place(library: Any, a: Any, *_: Any) -> None:
        a *= 0.5
        a += 1
        library.tanh(a, out=a)
        a *= 3
        a -= 2

    for name, passes, chain in [
        ("tanh(a * b + c) * 2 - 1", 4, lambda lib, a, b, c, *_: lib.tanh(a * b + c) * 2 - 1),
        ("(a * 2 + b) * a - b + 1", 3, lambda _, a, b, *__: (a * 2 + b) * a - b + 1),
        ("1 / (1 + exp(-a)) * 2", 2, lambda lib, a, *_: 1 / (1 + lib.exp(-a)) * 2),
        ("maximum((a - column) * row + 1, 0) * 2", 2, lambda lib, a, *v: lib.maximum((a - v[2]) * v[3] + 1, 0) * 2),
        ("where(a > 0, a * 2, b * 3) + 1", 3, lambda lib, a, b, *_: lib.where(a > 0, a * 2, b * 3) + 1),
        ("tanh(exp(a * 0.5) - 1) * 2", 2, lambda lib, a, *_: lib.tanh(lib.exp(a * 0.5) - 1) * 2),
        ("sin(a * b + c) * 2 - 1", 4, lambda lib, a, b, c, *_: lib.sin(a * b + c) * 2 - 1),
        ("in place, with tanh", 2, in_place),
    ]:
        figures = times(ours=partial(run_ours, chain), cupy=partial(chain, cupy, *theirs))
        yield f"{name}, {rows}x{columns}", with_copy_fraction(4 * passes * rows * columns, figures)


def in_both_variants(name: str, passes: int, norm: Callable[..., None], *arguments: Any) -> Rows:
    nbytes = 4 * passes * math.prod(arguments[0].shape)
    for variant, limit in (("plain", 0), ("textures", None)):
        cm.set_texture_limit(limit)
        yield f"{name}, {variant}", with_copy_fraction(nbytes, times(ours=partial(norm, *arguments)))


def norms() -> Rows:
    yield from across_maps(96, 55, [5, 24, 96])
    yield from across_maps(256, 55, [1, 3, 5, 8, 9, 16, 64, 255, 512])
    yield from across_maps(1024, 20, [5, 256])
    yield from across_maps(2048, 14, [5])
    yield from other_norms(256, 55)


def across_maps(channels: int, side: int, sizes: list[int]) -> Rows:
    x, g, y = (random(128, side, side, channels) for _ in range(3))
    for size, blocked in [*((size, False) for size in sizes), (5, True), (64, True)]:
        name, settings = f"{channels} maps, {'block' if blocked else 'window'} {size}", (size, SCALE, POWER, blocked)
        yield from in_both_variants(f"across {name}", 2, gemm.ResponseNormCrossMap, x, y, *settings)
        yield from in_both_variants(f"undo across {name}", 3, gemm.ResponseNormCrossMapUndo, g, x, y, *settings)


def other_norms(channels: int, side: int) -> Rows:
    x, m, g, y, denoms = (random(128, side, side, channels) for _ in range(5))
    across, within = (5, SCALE, POWER, False), (channels, 5, SCALE, POWER)
    yield from in_both_variants("contrast across", 3, gemm.ContrastNormCrossMap, x, m, y, *across)
    yield from in_both_variants("undo contrast across", 4, gemm.ContrastNormCrossMapUndo, g, x, m, y, *across)
    yield from in_both_variants("within", 3, cudamat_conv.ResponseNorm, x, denoms, y, *within)
    denoms.divide(2 * SCALE * POWER, g)  # Each call overwrites y, which would otherwise decay to zero.
    yield from in_both_variants("undo within", 6, cudamat_conv.ResponseNormUndo, g, denoms, x, y, m, *within)
    tensor = torch.randn(128, channels, side, side, device="cuda")
    yield f"across {channels} maps", times(torch=partial(torch.nn.functional.local_response_norm, tensor, 5, 5 * SCALE))


def products() -> Rows:
    a, b, c = (random(8192, 8192) for _ in range(3))
    (ta, tb, tc), (ca, cb, cc) = views(a, b, c)
    ours, theirs = partial(cm.dot, a, b, c), partial(torch.matmul, tb, ta, out=tc)
    for precision, tf32 in (("tf32", True), ("float32", False)):
        cm.set_tf32(tf32)
        torch.backends.cuda.matmul.allow_tf32 = tf32
        # The two sides alternate, because the GPU slows as it warms.
        turns = [times(ours=ours, torch=theirs) for _ in range(3)]
        figures = {name: float(np.median([turn[name] for turn in turns])) for name in turns[0]}
        yield f"dot 8192, {precision}", figures | ({} if tf32 else times(cupy=lambda: cupy.matmul(cb, ca, out=cc)))


def convolutions() -> Rows:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    for sizes in [(224, 3, 96, 11, 4, 2), (27, 96, 256, 5, 1, 2), (13, 384, 384, 3, 1, 1)]:
        yield from convolution_at(*sizes)
    images, desc = random(128, 55, 55, 96), cm.GetConvDesc(96, 96, 3, 3, 2, 2, 0, 0)
    maxes, targets = random(128, 27, 27, 96), random(128, 55, 55, 96)
    yield "MaxPool 55x55x96", times(ours=lambda: gemm.MaxPool(images, maxes, desc))
    yield "MaxPoolUndo 55x55x96", times(ours=lambda: gemm.MaxPoolUndo(images, maxes, maxes, targets, desc))


def convolution_at(side: int, channels: int, count: int, kernel: int, stride: int, padding: int) -> Rows:
    desc = cm.GetConvDesc(channels, count, kernel, kernel, stride, stride, padding, padding)
    images, filters = random(128, side, side, channels), random(*cm.GetWShape(desc))
    outputs = random(*cm.GetOutputShape4D(images.shape4d, desc))
    shapes = (matrix.shape4d for matrix in (images, filters, outputs))
    x, w, dy = (torch.randn(n, maps, height, width, device="cuda") for n, width, height, maps in shapes)
    dx, dw, grad = images.copy(), filters.copy(), torch.nn.grad
    for ours, theirs in [
        (partial(gemm.convUp, images, filters, outputs), partial(torch.conv2d, x, w, None)),
        (partial(gemm.convDown, outputs, filters, dx), partial(grad.conv2d_input, x.shape, w, dy)),
        (partial(gemm.convOutp, images, outputs, dw), partial(grad.conv2d_weight, x, w.shape, dy)),
    ]:
        name, ours, theirs = ours.func.__name__, partial(ours, desc), partial(theirs, stride, padding)
        yield f"{name} {side}x{side}x{channels} by {count} of {kernel}x{kernel}", times(ours=ours, torch=theirs)


def transfers() -> Rows:
    for side in (512, 4096):
        yield from transfers_at(side)


def transfers_at(side: int) -> Rows:
    matrix = cm.CUDAMatrix(np.ones((side, side)))
    host, tensor = torch.from_numpy(matrix.numpy_array.T), views(matrix)[0][0]
    yield f"upload {side**2 >> 18} MiB", times(ours=matrix.copy_to_device, torch=lambda: tensor.copy_(host))
    yield f"download {side**2 >> 18} MiB", times(ours=matrix.copy_to_host, torch=lambda: host.copy_(tensor))


def rbm() -> Rows:
    example = runpy.run_path(str(workloads.EXAMPLES / "rbm" / "rbm.py"))
    for hiddens, batch_size in [(500, 100), (4096, 128)]:
        sizes, steps = (784, hiddens, batch_size), 200
        data = cm.empty((784, steps * batch_size)).fill_with_rand().less_than(0.2)
        peer = CupyRbm(*sizes, example["LEARNING_RATE"], example["MOMENTUM"])
        epochs = {"cupy": partial(peer.run_epoch, cupy.from_dlpack(data).T)}
        for name, captured in (("ours", False), ("captured", True)):
            model = example["Rbm"](*sizes)
            epochs[name] = partial(example["run_epoch"], model, example["step_of"](model, captured), data)
        errors = {f"{name}_error": epoch() for name, epoch in epochs.items()}
        yield (
            f"a step, 784x{hiddens}, batch {batch_size}",
            {n: t / steps for n, t in times(0.01, **epochs).items()} | errors,
        )


SECTIONS = {f.__name__: f for f in (calls, bandwidth, chains, norms, products, convolutions, transfers, rbm)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
    chosen = parser.parse_args().sections or list(SECTIONS)
    if not set(chosen) <= set(SECTIONS):
        parser.error(f"choose from {', '.join(SECTIONS)}")
    if not (torch.cuda.is_available() and cm.get_texture_limit()):
        sys.exit("error: this needs a GPU, for cudamat and for PyTorch.")
    cm.CUDAMatrix.init_random(0)
    for section in chosen:
        for name, figures in SECTIONS[section]():
            print(
                json.dumps({"section": section, "name": name, **{k: float(f"{v:.4g}") for k, v in figures.items()}}),
                flush=True,
            )
        cm.release_memory()
