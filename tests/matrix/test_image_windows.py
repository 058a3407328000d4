"""Tests the Toronto fork's convolutions and pools against a table of the pixel that each tap of each window reads."""

from typing import NamedTuple

import numpy as np
import pytest
import reference
from matrices import as_images, assert_holds, assert_images, image_pair, pair, poisoned, poisoned_images

import cudamat as cm
from cudamat import CUDAMatException, cudamat_conv, cudamat_conv_gemm
from cudamat.images import im2col, nhwc
from cudamat.images.geometry import Axis, Geometry
from cudamat.ops.conv_gemm import Mode

each_module = pytest.mark.parametrize("module", [cudamat_conv, cudamat_conv_gemm], ids=["conv", "gemm"])


class Case(NamedTuple):
    """Describes a test case. Triples are (t, y, x). `extra` windows go beyond those that fit."""

    samples: int
    channels: int
    filters: int
    size: tuple
    kernel: tuple
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    extra: tuple = (0, 0, 0)
    inputs: slice = slice(0, None)
    outputs: slice = slice(0, None)

    @property
    def desc(self):
        (kt, *kernel), (st, *stride), (pt, *padding) = self.kernel, self.stride, self.padding
        bounds = self.inputs.start, self.inputs.stop or 0, self.outputs.start, self.outputs.stop or 0
        return cm.GetConvDesc(self.channels, self.filters, *kernel, *stride, *padding, kt, st, pt, *bounds)

    @property
    def reads(self):
        """Returns a [window, tap, pixel] table for each axis."""
        tables = []
        for size, kernel, stride, padding, extra in zip(*self[3:8], strict=True):
            starts = np.arange((size + 2 * padding - kernel) // stride + 1 + extra) * stride - padding
            tables.append((starts[:, None] + np.arange(kernel))[:, :, None] == np.arange(size))
        return [table.astype(float) for table in tables]

    def shape(self, channels, sizes):
        return sizes[0], channels, *sizes[1:], self.samples

    @property
    def image_shape(self):
        return self.shape(self.channels, self.size)

    def output_shape(self, channels):
        return self.shape(channels, [len(table) for table in self.reads])

    def patches(self, x):
        """Returns the patches as [window t, y, x][tap t, channel, y, x][sample]."""
        return np.einsum("AaT,BbY,CcX,TkYXn->ABCakbcn", *self.reads, x, optimize=True)

    def unpatch(self, patches):
        return np.einsum("AaT,BbY,CcX,ABCakbcn->TkYXn", *self.reads, patches, optimize=True)


FLAT = [
    Case(1, 1, 1, (1, 1, 1), (1, 1, 1)),
    Case(131, 3, 5, (1, 7, 9), (1, 3, 2), (1, 2, 1), (0, 1, 2)),
    Case(3, 5, 17, (1, 9, 11), (1, 2, 2), (1, 3, 4), (0, 0, 1)),  # Strides beyond the kernel.
    # Windows outside the image, and pixels in no window.
    Case(9, 2, 3, (1, 6, 7), (1, 3, 3), (1, 2, 2), (0, 4, 0), (0, 1, -1)),
    Case(16, 7, 6, (1, 5, 5), (1, 5, 4), padding=(0, 2, 0), inputs=slice(2, 5), outputs=slice(1, 4)),
]
DEEP = [
    Case(5, 2, 3, (6, 4, 5), (3, 2, 3), (2, 1, 2)),
    Case(33, 4, 5, (4, 3, 3), (3, 2, 2), padding=(1, 1, 0), inputs=slice(1, 3), outputs=slice(2, 5)),
]


@pytest.fixture(params=["whole", "in bands"])
def bands(request, monkeypatch):
    for name in ("GPU_PATCH_VALUES", "CPU_PATCH_VALUES") * (request.param == "in bands"):
        monkeypatch.setattr(im2col, name, 2000)


def operands(rng, case, local=False):
    """Returns images, filters and gradients, with the results of the three passes."""
    (images, x), (hidden, g) = image_pair(rng, case.image_shape), image_pair(rng, case.output_shape(case.filters))
    patches, chosen = case.patches(x[:, case.inputs]), g[:, case.outputs]
    own = "BC" * local
    dw = np.einsum(f"ABCakbcn,AfBCn->{own}akbcf", patches, chosen, optimize=True)
    (filters, w), y, dx = image_pair(rng, dw.shape), np.zeros_like(g), np.zeros_like(x)
    y[:, case.outputs] = np.einsum(f"ABCakbcn,{own}akbcf->AfBCn", patches, w, optimize=True)
    dx[:, case.inputs] = case.unpatch(np.einsum(f"AfBCn,{own}akbcf->ABCakbcn", chosen, w, optimize=True))
    return (images, filters, hidden), (y, dx, dw)


def check_passes(rng, case, up, down, outp, local=False):
    (images, filters, hidden), results = operands(rng, case, local)
    calls = [(up, images, filters), (down, hidden, filters), (outp, images, hidden)]
    for (function, *inputs), result in zip(calls, results, strict=True):
        written = np.s_[:, case.outputs] if function is up else ...
        for keep in (0, 0.5):
            start = rng.uniform(-1, 1, result.shape)
            expected = start.copy()
            expected[written] = keep * start[written] + result[written]
            start[written] = start[written] if keep else np.nan
            targets = as_images(start)
            assert function(*inputs, targets, case.desc, keep) is None
            assert_images(targets, expected, 1e-4)


@each_module
@pytest.mark.parametrize("case", FLAT)
def test_convolution(rng, module, case, bands):
    check_passes(rng, case, module.convUp, module.convDown, module.convOutp)


WIDE = [
    Case(70, 19, 37, (1, 9, 8), (1, 3, 2), (1, 2, 1), (0, 1, 2)),
    Case(5, 40, 50, (1, 6, 7), (1, 3, 3), padding=(0, 1, 1), inputs=slice(3, 36), outputs=slice(9, 42)),
    Case(33, 8, 24, (1, 6, 7), (1, 3, 3), (1, 2, 2), (0, 4, 0), (0, 1, 2)),
    Case(9, 2, 5, (1, 6, 7), (1, 3, 3), (1, 2, 2), (0, 4, 0), (0, 1, -1)),
    Case(9, 6, 5, (1, 12, 13), (1, 3, 3), (1, 2, 2), (0, -1, 0), (0, 0, -2)),
    Case(67, 3, 24, (1, 23, 22), (1, 7, 6), (1, 4, 3), (0, 2, 5)),
    Case(130, 6, 20, (1, 4, 5), (1, 4, 5)),
]


@pytest.fixture
def on_tensor_cores(device, monkeypatch):
    """Sends convolutions of any size to tensor cores, and returns the list of the passes that go there."""
    if not device.is_gpu or device.allowed_tiers[0].value != "wgmma":
        pytest.skip("needs Hopper's tensor cores")
    passes, run = [], nhwc.NhwcConvolution.run
    monkeypatch.setattr(nhwc, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(nhwc, "MIN_CHANNELS", 4)
    monkeypatch.setattr(nhwc.NhwcConvolution, "run", lambda *job: passes.append(run(*job)))
    return passes


@pytest.mark.parametrize("case", [FLAT[1], FLAT[2], *WIDE])
def test_convolution_on_tensor_cores(rng, case, on_tensor_cores):
    check_passes(rng, case, cudamat_conv_gemm.convUp, cudamat_conv_gemm.convDown, cudamat_conv_gemm.convOutp)
    assert len(on_tensor_cores) == 6


def test_the_nhwc_copies_give_the_same_convolution_for_any_geometry(rng):
    def copy_of(operand, values):
        copy, (origin_y, origin_x) = (
            np.zeros((operand.samples, *operand.grid, *operand.fold, operand.channels)),
            operand.origin,
        )
        for p, q, i, j in np.ndindex(copy.shape[1:5]):
            y, x = p * operand.fold[0] + i + origin_y, q * operand.fold[1] + j + origin_x
            if 0 <= y < operand.size[0] and 0 <= x < operand.size[1]:
                copy[:, p, q, i, j] = values[:, y, x].T
        return copy.reshape(operand.nhwc_shape)

    for _ in range(100):
        across, down = (Axis(*rng.integers((1, 1, 1, 1, -3), (10, 6, 6, 5, 8)).tolist()) for _ in range(2))
        channels = int(rng.choice([2, nhwc.MIN_CHANNELS]))
        x, w = (
            rng.normal(size=(channels, down.size, across.size, 2)),
            rng.normal(size=(channels, down.kernel, across.kernel, 3)),
        )
        reads = [
            (np.arange(a.count)[:, None] * a.stride - a.padding + np.arange(a.kernel))[:, :, None] == np.arange(a.size)
            for a in (down, across)
        ]
        job = nhwc.NhwcConvolution.of(
            Mode.FORWARD, Geometry(2, channels, across, down, Axis(1, 1, 1, 1, 0)), channels, 3
        )
        actual = reference.conv(copy_of(job.operands[0], x), copy_of(job.operands[1], w), job.window)
        expected = np.einsum("BbY,CcX,kYXn,kbcf->nBCf", *(table * 1.0 for table in reads), x, w, optimize=True)
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_a_convolution_on_tensor_cores_writes_through_a_slice(rng, on_tensor_cores):
    case = WIDE[0]
    (images, filters, hidden), (y, _, _) = operands(rng, case)
    whole = cm.empty((case.samples + 3, hidden.shape[1]))
    targets = whole[: case.samples]
    targets.set_shape4d(hidden.shape4d)
    whole.assign(2)
    cudamat_conv_gemm.convUp(images, filters, targets, case.desc, 1)
    assert_holds(whole, np.pad(y.reshape(-1, case.samples).T, [(0, 3), (0, 0)]) + 2, 1e-4)
    assert on_tensor_cores


def test_a_captured_convolution_on_tensor_cores_reads_new_values(rng, on_tensor_cores):
    case = WIDE[0]
    (images, _, hidden), (_, _, dw) = operands(rng, case)
    targets = as_images(0 * dw)
    with cm.capture() as step:
        images.mult(2)
        cudamat_conv_gemm.convOutp(images, hidden, targets, case.desc, 1, 0.25)
    bystanders = [cm.empty(images.shape).assign(7) for _ in range(4)]
    step.replay()
    step.replay()
    assert_images(targets, (0.5 + 1) * dw, 1e-4)
    assert on_tensor_cores
    assert all((each.asarray() == 7).all() for each in bystanders)


@pytest.mark.parametrize("case", FLAT)
def test_local_filters(rng, case, bands):
    check_passes(rng, case, cudamat_conv.localUp, cudamat_conv.localDown, cudamat_conv.localOutp, local=True)


@pytest.mark.parametrize("case", DEEP)
def test_three_dimensions(rng, case, bands):
    gemm = cudamat_conv_gemm
    check_passes(rng, case, gemm.convUp3D, gemm.convDown3D, gemm.convOutp3D)
    (images, filters, hidden), (y, _, dw) = operands(rng, case)
    (bias, b), targets = pair(rng, (1, case.filters)), as_images(0 * y)
    gemm.convUp3D(images, filters, targets, case.desc, bias=bias)
    assert_images(targets, y + b.reshape(-1, 1, 1, 1))
    gemm.convOutp3D(images, hidden, as_images(dw), case.desc, 1, dbias := poisoned(b.shape))
    assert_holds(dbias, [hidden.asarray().T.reshape(y.shape).sum((0, 2, 3, 4), float)], 1e-4)


@pytest.mark.parametrize("tile", [(0, 0), (1, 1), (3, 5), (0, 4), (9, 1)], ids=str)
def test_partial_sums(rng, tile, bands):
    case = FLAT[1]
    (images, _, hidden), (_, _, by_window) = operands(rng, case, local=True)
    tiles = by_window
    for axis in (0, 1):
        tiles = np.add.reduceat(tiles, np.arange(0, tiles.shape[axis], tile[axis] or 99), axis)
    for temp in (None, poisoned_images(tiles.shape)):
        targets, start = image_pair(rng, by_window.shape[2:])
        cudamat_conv.convOutp(images, hidden, targets, case.desc, 2, *tile, temp)
        assert_images(targets, 2 * start + by_window.sum((0, 1)), 1e-4)
    assert_images(temp, tiles if any(tile) else 2 * start + tiles, 1e-4)


@pytest.mark.parametrize("case", [FLAT[1]._replace(filters=3), FLAT[4]])
def test_scaled_gradients_and_inner_products(rng, case):
    (images, _, hidden), (_, _, dw) = operands(rng, case)
    cudamat_conv_gemm.convOutp(images, hidden, targets := poisoned_images(dw.shape), case.desc, scaleGradients=0.25)
    assert_images(targets, dw / 4, 1e-4)
    targets, start = image_pair(rng, (*case.kernel[1:], 1))
    cudamat_conv_gemm.convInnerp(images, hidden, targets, case.desc, 2, 0.25)
    assert_images(targets, 2 * start + np.einsum("akbck->bc", dw)[..., None] / 4, 1e-4)


def test_a_convolution_into_its_own_images(rng, bands):
    case = Case(40, 3, 3, (1, 6, 6), (1, 3, 3), padding=(0, 1, 1))
    (images, filters, _), (y, _, _) = operands(rng, case)
    cudamat_conv.convUp(images, filters, images, case.desc)
    assert_images(images, y)


@pytest.mark.parametrize(
    ("module", "suffix", "frames"), [(cudamat_conv, "", 1), (cudamat_conv_gemm, "", 1), (cudamat_conv_gemm, "3D", 3)]
)
def test_biases(rng, module, suffix, frames):
    (h, x), (bias, b) = image_pair(rng, (frames, 5, 3, 4, 7)), pair(rng, (1, 5))
    getattr(module, f"AddAtAllLocs{suffix}")(h, bias)
    x += b.reshape(5, 1, 1, 1)
    assert_images(h, x)
    getattr(module, f"AddUpAllLocs{suffix}")(h, bias, 2)
    assert_holds(bias, 2 * b + x.sum((0, 2, 3, 4)), 1e-4)
    assert h.shape == (7, frames * 60)


@pytest.mark.parametrize(
    ("module", "suffix", "case"),
    [(module, "", case) for module in (cudamat_conv, cudamat_conv_gemm) for case in FLAT]
    + [(cudamat_conv_gemm, "3D", case) for case in DEEP],
)
def test_pools(rng, module, suffix, case):
    x, shape = rng.integers(-4, 0, case.image_shape).astype(float), case.output_shape(case.channels)
    (grad, g), images, outputs = image_pair(rng, shape), as_images(x), poisoned_images(shape)
    patches, inside = case.patches(x), case.patches(np.ones_like(x))

    def per_window(values):
        return values.transpose(0, 4, 1, 2, 7, 3, 5, 6).reshape(*shape, -1)

    def per_tap(values):
        return values.transpose(0, 2, 3, 1, 4)[:, :, :, None, :, None, None]

    area = np.maximum(per_window(inside).sum(-1), 1)
    getattr(module, f"AvgPool{suffix}")(images, outputs, case.desc)
    assert_images(outputs, per_window(patches).sum(-1) / area)
    getattr(module, f"MaxPool{suffix}")(images, outputs, case.desc)
    maxes = per_window(np.where(inside, patches, -2e38)).max(-1)
    assert_images(outputs, maxes)
    argmax_indices = patches == per_tap(maxes)
    for keep in (0, 0.5):
        for name, inputs, sent in [
            ("Avg", [grad], inside * per_tap(g / area)),
            ("Max", [images, grad, outputs], argmax_indices * per_tap(g)),
        ]:
            targets = as_images(x if keep else x * np.nan)
            getattr(module, f"{name}Pool{suffix}Undo")(*inputs, targets, case.desc, keep)
            assert_images(targets, keep * x + case.unpatch(sent))
    tangents, r = image_pair(rng, x.shape)
    cudamat_conv_gemm.MaxPoolRprop(images, tangents, outputs, grad, case.desc, 3)
    assert_images(grad, 3 * g + per_window(argmax_indices * case.patches(r)).sum(-1))


def test_a_max_pool_skips_nan():
    images, targets = as_images(np.array([np.nan, -7, np.nan, np.nan]).reshape(1, 4, 1)), cm.empty((1, 2, 1, 1))
    cudamat_conv.MaxPool(images, targets, cm.GetConvDesc(1, 1, 1, 2, 1, 2, 0, 0))
    assert_holds(targets, [[-7, -2e38]])


def test_descriptions():
    desc = cm.GetConvDesc(6, 8, 3, 5, 1, 2, 1, 0, 2, 3, 1, input_channel_begin=2, output_channel_end=7)
    assert vars(desc) == vars(cm.ConvDesc(6, 8, 3, 5, 2, 1, 2, 3, -1, 0, -1, 2, 6, 0, 7, 1))
    assert cm.GetConvDescTuple(desc) == (8, 3, 5, 1, 2, 1, 0)
    assert cm.GetConvDescTuple3D(desc) == (8, 3, 5, 2, 1, 2, 3, 1, 0, 1)
    assert cm.GetOutputShape(10, 20, desc) == (10, 8)
    assert cm.GetOutputShape4D((9, 20, 10, 6), desc) == (9, 8, 10, 8)
    assert cm.GetOutputShape5D((9, 20, 10, 6, 7), desc) == (9, 8, 10, 8, 3)
    assert (cm.GetWShape(desc), cm.GetInputSize(desc), cm.GetOutputSize(desc)) == ((7, 5, 3, 4, 2), 120, 7)
    assert (cudamat_conv.DivUp(7, 2), cudamat_conv_gemm.DivUp(8, 2)) == (4, 4)


def test_operands_that_do_not_agree():
    images, filters, outputs = cm.empty((2, 4, 4, 3)), cm.empty((5, 3, 3, 3)), cm.empty((2, 2, 2, 5))

    def desc(**changes):
        result = cm.GetConvDesc(3, 5, 3, 3, 1, 1, 0, 0)
        vars(result).update(changes)
        return result

    conv = cudamat_conv
    conv.convUp(images, filters, outputs, desc())
    for mistake in [
        lambda: conv.convUp(cm.empty((3, 4, 4, 3)), filters, outputs, desc()),
        lambda: conv.convUp(cm.empty((2, 4, 4, 6)), filters, outputs, desc()),
        lambda: conv.convUp(cm.empty((2, 48)), filters, outputs, desc()),
        lambda: conv.convUp(images.copy().set_shape((1, 48)), filters, outputs, desc()),
        lambda: conv.convUp(images, filters, outputs, desc(kernel_size_x=2)),
        lambda: conv.convUp(images, filters, outputs, desc(stride_y=0)),
        lambda: conv.convUp(images, filters, outputs, desc(stride_y=2**40)),
        lambda: conv.convDown(outputs, filters, images, desc(input_channel_begin=1, input_channel_end=4)),
        lambda: conv.localOutp(images, outputs, filters, desc()),
        lambda: conv.convOutp(images, outputs, filters, desc(), 0, 1, 1, filters.copy()),
        lambda: conv.MaxPool(images, outputs, desc()),
        lambda: conv.AvgPool(images, cm.empty((2, 2, 2, 6)), desc()),
        lambda: conv.MaxPoolUndo(images, images, outputs, images, desc()),
        lambda: conv.AddAtAllLocs(images, cm.empty((1, 1))),
        lambda: cudamat_conv_gemm.convInnerp(images, outputs, cm.empty((1, 3, 3, 1)), desc()),
    ]:
        with pytest.raises(CUDAMatException, match="dimensions"):
            mistake()
    with pytest.raises(CUDAMatException, match="not supported"):
        conv.convUp(images, filters, outputs, desc(num_groups=2))
    filters.free_device_memory()
    with pytest.raises(CUDAMatException, match="not in device memory"):
        conv.convUp(images, filters, outputs, desc())
